/**
 * The notebook's own plotly figures.
 *
 * A browser keeps only some sixteen WebGL contexts, and does not reliably print them. So a WebGL figure is first made
 * into a picture, one figure at a time, and is live only while it is on the screen.
 */

import type { Plotly } from "../viewer/chart";
import { reason, record } from "../viewer/checks";
import { element, fill } from "../viewer/dom";
import { omit } from "./failures";

export interface FullPlotly extends Plotly {
  newPlot(node: HTMLElement, figure: object): Promise<unknown>;
  toImage(node: HTMLElement, options: object): Promise<string>;
}

interface Plot extends HTMLElement {
  data?: { type?: string }[];
  _fullData?: { type: string; index: number }[];
}

const CONFIG = { displaylogo: false, showSendToCloud: false };
let pictures = Promise.resolve();

export class FigureView {
  /** Settles when the figure, or the line in its place, is on the page. */
  drawn: Promise<void>;

  private readonly saved: string;
  private readonly plot: Plot = element("div");
  private readonly picture = element("img");
  private readonly webgl: boolean;
  private width = 0;
  private onScreen = false;
  private failed = false;

  constructor(
    private readonly host: HTMLElement,
    private readonly plotly: FullPlotly,
  ) {
    this.saved = host.querySelector("script")?.textContent ?? "null";
    this.webgl = host.classList.contains("webgl");
    fill(host, this.plot);
    this.drawn = this.webgl ? (pictures = pictures.then(() => this.takePicture())) : this.draw();
    addEventListener("resize", () => this.refresh());
  }

  /** Follows the page's width, and whether it is printing. */
  refresh(): void {
    if (this.failed || (this.webgl && !this.picture.src)) return;
    if (this.webgl && (!this.onScreen || document.documentElement.classList.contains("rp-printing"))) {
      this.release();
      fill(this.host, this.picture);
    } else if (this.width !== this.host.clientWidth) {
      fill(this.host, this.plot);
      this.drawn = this.draw();
    }
  }

  private async draw(): Promise<void> {
    try {
      // Parsed anew, since plotly.js writes into a figure, and cannot read its typed arrays a second time.
      const figure = record(JSON.parse(this.saved));
      const layout = record(figure.layout);
      this.width = this.host.clientWidth;
      const width = Math.min(Number(layout.width) || Infinity, this.width);
      await this.plotly.newPlot(this.plot, { ...figure, layout: { height: 450, ...layout, width }, config: CONFIG });
      // plotly.js raises neither of these.
      if (this.plot.querySelector(".no-webgl")) throw new Error("this browser has no WebGL");
      for (const { type, index } of this.plot._fullData ?? []) {
        const asked = this.plot.data?.[index]?.type ?? type;
        if (asked !== type) throw new Error(`plotly.js has no ${asked} trace`);
      }
    } catch (error) {
      this.fail(error);
    }
  }

  private async takePicture(): Promise<void> {
    await this.draw();
    if (this.failed) return;
    try {
      const { offsetHeight: height } = this.plot;
      this.picture.src = await this.plotly.toImage(this.plot, { format: "svg", width: null, height });
    } catch (error) {
      return this.fail(error);
    }
    this.refresh();
    new IntersectionObserver((entries) => {
      this.onScreen = entries.at(-1)?.isIntersecting ?? false;
      this.refresh();
    }).observe(this.host);
  }

  private release(): void {
    this.width = 0;
    this.plotly.purge(this.plot);
  }

  private fail(error: unknown): void {
    this.failed = true;
    fill(this.host, omit(this.host, "A figure", reason(error)));
  }
}
