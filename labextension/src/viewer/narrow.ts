/** Fits a chart of horizontal bars to a phone, where names beside the bars would leave them no room. */

import type { Chart, PlotlyFigure } from "./model";

const NARROW_PX = 400;
const ROW_PX = 40;
const GAP = 0.5; // The share of a row that its name takes.

interface Layout {
  xaxis?: { range?: [number, number] };
  yaxis?: { ticktext?: unknown };
  annotations?: unknown[];
  showlegend?: boolean;
}

/** In a narrow chart, each row's name goes above its bar. Any other chart is returned as it is. */
export function fitted(chart: Chart, width: number): { figure: PlotlyFigure; height: number } {
  const { data, layout } = chart.figure;
  const { xaxis, yaxis, annotations = [], showlegend = true } = layout as Layout;
  const names = yaxis?.ticktext;
  if (width >= NARROW_PX || !Array.isArray(names) || !data.some((trace) => trace.orientation === "h")) return chart;
  const above = { x: 0, xref: "paper", xanchor: "left", yanchor: "bottom", showarrow: false, borderpad: 0 };
  const rows = names.map((text: unknown, row) => ({ ...above, text, y: row - (1 - GAP) / 2 }));
  // Figures at the bars' ends keep their size in pixels, so they need a larger share of the axis.
  const labelled = annotations.length > 0 || data.some((trace) => trace.text);
  const range = labelled && xaxis?.range ? { range: [xaxis.range[0], 1.3 * xaxis.range[1]] } : {};
  const changes = {
    xaxis: { ...xaxis, ...range },
    yaxis: { visible: false, range: [names.length - 0.5, -0.8] },
    annotations: [...annotations, ...rows],
    bargap: GAP,
    margin: { l: 8, r: 12, t: 0 },
  };
  return {
    figure: { data, layout: { ...layout, ...changes } },
    height: (showlegend ? 95 : 55) + ROW_PX * names.length,
  };
}
