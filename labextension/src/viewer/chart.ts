/** A chart block. Drawing is the slow part of a panel, so charts take turns, those on screen first. */

import { reason } from "./checks";
import { attributes, basisTag, element, fill, write } from "./dom";
import { themed } from "./figure";
import type { Chart } from "./model";
import { fitted } from "./narrow";
import { palette } from "./theme";

export interface Plotly {
  react(node: HTMLElement, figure: object): Promise<unknown>;
  purge(node: HTMLElement): void;
}

const CONFIG = { displayModeBar: false, showTips: false };

const waiting = new Set<ChartView>();
// A channel yields to input between charts without the delay that nested timers are given.
const turns = new MessageChannel();
let turnPending = false;
turns.port1.onmessage = () => {
  turnPending = false;
  const charts = [...waiting];
  (charts.find((chart) => chart.onScreen) ?? charts[0])?.draw();
  requestTurn();
};

function requestTurn(): void {
  if (turnPending || !waiting.size) return;
  turnPending = true;
  turns.port2.postMessage(null);
}

export class ChartView {
  readonly node: HTMLElement;
  onScreen = true;

  private readonly heading = element("div", "rp-block-title");
  private readonly plot = attributes(element("div", "rp-plot"), { role: "img" });
  private readonly caption = element("figcaption", "rp-caption");
  private readonly observers: (ResizeObserver | IntersectionObserver)[];
  private chart?: Chart;
  private plotly?: Plotly;
  private drawnWidth = 0;

  constructor(loading: Promise<Plotly>) {
    this.node = element("figure", "rp-chart", this.heading, this.plot, this.caption);
    this.observers = [
      new ResizeObserver(() => {
        if (this.plot.clientWidth && this.plot.clientWidth !== this.drawnWidth) this.redraw();
      }),
      new IntersectionObserver((entries) => (this.onScreen = entries.at(-1)?.isIntersecting ?? true)),
    ];
    this.observe();
    loading.then(
      (plotly) => {
        this.plotly = plotly;
        if (this.chart) this.redraw();
      },
      (error: unknown) => this.fail(error),
    );
  }

  show(chart: Chart): void {
    this.chart = chart;
    fill(this.heading, chart.title, basisTag(chart.basis));
    write(attributes(this.caption, { role: "" }), chart.caption);
    attributes(this.plot, { "aria-label": chart.title });
    this.plot.style.height ||= `${chart.height}px`; // Drawing sets it from then on.
    this.redraw();
  }

  redraw(): void {
    if (!this.plotly) return;
    waiting.add(this);
    requestTurn();
  }

  draw(): void {
    waiting.delete(this);
    const { plotly, chart, plot } = this;
    if (!plotly || !chart) return;
    this.drawnWidth = plot.clientWidth;
    if (!this.drawnWidth) {
      // JupyterLab hides its page for less than a frame when the theme changes, which only a new observation reports.
      this.observe();
      // A hidden chart is emptied, so that it cannot come back showing an earlier position.
      return plotly.purge(plot);
    }
    try {
      const { figure, height } = fitted(chart, this.drawnWidth);
      plot.style.height = `${height}px`;
      const { data, layout } = themed(figure, palette(plot), getComputedStyle(plot).fontFamily);
      const sized = { ...layout, width: this.drawnWidth, height };
      plotly.react(plot, { data, layout: sized, config: CONFIG }).catch((error: unknown) => this.fail(error));
    } catch (error) {
      this.fail(error);
    }
  }

  dispose(): void {
    this.chart = undefined;
    waiting.delete(this);
    for (const observer of this.observers) observer.disconnect();
    this.plotly?.purge(this.plot);
  }

  private observe(): void {
    for (const observer of this.observers) {
      observer.disconnect();
      observer.observe(this.plot);
    }
  }

  private fail(error: unknown): void {
    this.plotly?.purge(this.plot);
    write(attributes(this.caption, { role: "alert" }), `This chart cannot be drawn: ${reason(error)}`);
  }
}
