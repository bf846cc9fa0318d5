/** Brings an exported report to life: its panels, the notebook's own plotly figures, and printing. */

import type { Plotly } from "../viewer/chart";
import { reason, record } from "../viewer/checks";
import { mount, showProblem, type Mounted } from "../viewer/viewer";

const { Plotly: plotly } = globalThis as unknown as { Plotly: Plotly };

const PAUSE_MS = 30;

function stored(host: HTMLElement): unknown {
  return JSON.parse(host.querySelector("script")?.textContent ?? "null");
}

function mountFigure(host: HTMLElement): Mounted {
  const figure = record(stored(host));
  const fail = (error: unknown) => showProblem(host, `This figure cannot be drawn: ${reason(error)}.`);
  const draw = () => {
    try {
      const layout = record(figure.layout);
      const width = Math.min(Number(layout.width) || Infinity, host.clientWidth);
      const config = { displaylogo: false, showSendToCloud: false };
      plotly.react(host, { ...figure, layout: { height: 450, ...layout, width }, config }).catch(fail);
    } catch (error) {
      fail(error);
    }
  };
  host.replaceChildren();
  draw();
  addEventListener("resize", draw);
  return { setPrinting: draw, dispose: () => plotly.purge(host) };
}

const all = (selector: string) => [...document.querySelectorAll<HTMLElement>(selector)];
const loaded = Promise.resolve(plotly);
const waiting = [
  ...all("[data-rnnprof-panel]").map((host) => () => mount(host, stored(host), loaded)),
  ...all("[data-rnnprof-figure]").map((host) => () => mountFigure(host)),
];
const mounted: Mounted[] = [];

/** One at a time, so that the first panel is painted before the rest are built. */
function mountNext(): void {
  const next = waiting.shift();
  if (!next) return;
  requestAnimationFrame(() => setTimeout(mountNext, PAUSE_MS));
  mounted.push(next());
}
mountNext();

function setPrinting(printing: boolean): void {
  if (document.documentElement.classList.contains("rp-printing") === printing) return;
  mounted.push(...waiting.splice(0).map((next) => next()));
  document.documentElement.classList.toggle("rp-printing", printing);
  for (const each of mounted) each.setPrinting(printing);
}

addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
// PDF export asks for this, so that every chart has settled before the page is printed.
if (location.hash === "#print") void loaded.then(() => setPrinting(true));
