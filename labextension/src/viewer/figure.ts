/** Dresses a document's plotly figure in the panel's theme. */

import type { PlotlyFigure } from "./model";

// These fetch from the network, run commands, or reach prototypes; a profile's charts need none of them.
const REFUSED = new Set(["images", "source", "template", "updatemenus", "sliders", "__proto__", "constructor"]);
const ROLE = /^var\(--rnnprof-([a-z-]+)\)$/;

export function themed(figure: PlotlyFigure, color: (role: string) => string, family: string): PlotlyFigure {
  const copy = (item: unknown, key: string): unknown => {
    if (typeof item === "string") {
      const role = /color/i.test(key) && ROLE.exec(item)?.[1];
      return role ? color(role) : item;
    }
    if (Array.isArray(item)) return item.map((each) => copy(each, key));
    if (typeof item !== "object" || item === null) return item;
    const kept = Object.entries(item).filter(([name]) => !REFUSED.has(name));
    return Object.fromEntries(kept.map(([name, each]) => [name, copy(each, name)]));
  };
  const { data, layout } = copy(figure, "") as PlotlyFigure;
  const axis = {
    automargin: true,
    gridcolor: color("grid"),
    linecolor: color("line"),
    zerolinecolor: color("line"),
    tickfont: { color: color("muted"), size: 12 },
    title: { font: { color: color("muted"), size: 12 }, standoff: 8 },
  };
  const template = {
    layout: {
      font: { family, size: 12, color: color("text") },
      colorway: ["real", "padding", "packed", "backward", "dense", "outside"].map(color),
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 48, r: 16, t: 12, b: 40, pad: 3 },
      legend: { orientation: "h", x: 0, y: 1.02, font: { size: 12 }, yanchor: "bottom", traceorder: "normal" },
      hoverlabel: {
        bgcolor: color("background"),
        bordercolor: color("line"),
        font: { family, color: color("text") },
        namelength: -1,
      },
      // Dragging would zoom by accident, and would keep a finger from scrolling the page.
      dragmode: false,
      annotationdefaults: { font: { size: 12 }, arrowcolor: color("muted") },
      shapedefaults: { line: { color: color("muted"), width: 1 } },
      xaxis: axis,
      yaxis: axis,
    },
    data: { bar: [{ marker: { line: { width: 0 } }, error_x: { color: color("text") } }] },
  };
  return { data, layout: { ...layout, template } };
}
