/** Brings an exported report to life: its panels, the notebook's own plotly figures, and printing. */

import { mount, type Mounted } from "../viewer/viewer";
import { listFailure, omit, publishFailures } from "./failures";
import { FigureView, type FullPlotly } from "./figures";
import { noteMissingFonts } from "./fonts";
import { keepNumbersWhole } from "./numbers";
import { fitToPaper } from "./paper";

const { Plotly: plotly } = globalThis as unknown as { Plotly: FullPlotly };

const PAUSE_MS = 30;

const all = (selector: string) => [...document.querySelectorAll<HTMLElement>(selector)];
const loaded = Promise.resolve(plotly);
const panels: Mounted[] = [];
const figures: FigureView[] = [];
const waiting = [
  ...all("[data-rnnprof-panel]").map((host) => () => {
    panels.push(mount(host, JSON.parse(host.querySelector("script")?.textContent ?? "null"), loaded));
  }),
  ...all("[data-rnnprof-figure]").map((host) => () => void figures.push(new FigureView(host, plotly))),
];

/** One at a time, so that the first panel is painted before the rest are built. */
function mountNext(): void {
  const next = waiting.shift();
  if (!next) return;
  requestAnimationFrame(() => setTimeout(mountNext, PAUSE_MS));
  next();
}
mountNext();

for (const node of all(".rp-maths[data-failure]")) {
  const line = omit(node, "The typeset form of some TeX", node.dataset.failure ?? "");
  (node.closest("p") ?? node).after(line);
}
all("pre.output, .prose table:not(table table)").forEach(keepNumbersWhole);

for (const image of document.images) {
  const fail = () => image.replaceWith(omit(image, "An image", "the browser cannot read it"));
  if (image.complete && !image.naturalWidth) queueMicrotask(fail);
  else image.onerror = fail;
}

let opened: HTMLElement[] = [];

function setPrinting(printing: boolean): void {
  if (document.documentElement.classList.contains("rp-printing") === printing) return;
  document.documentElement.classList.toggle("rp-printing", printing);
  for (const next of waiting.splice(0)) next();
  if (printing) opened = all(".prose details:not([open]), .missing:not([open])");
  for (const details of opened) details.toggleAttribute("open", printing);
  for (const panel of panels) panel.setPrinting(printing);
  if (printing) fitToPaper();
  for (const figure of figures) figure.refresh();
}

/** PDF export asks for this, so that every chart has settled before the page is printed. */
async function preparePdf(): Promise<void> {
  await new Promise((done) => addEventListener("load", done));
  setPrinting(true);
  await Promise.all(figures.map((figure) => figure.drawn));
  for (const alert of all("[data-rnnprof-panel] [role=alert]")) listFailure(alert, alert.textContent);
  noteMissingFonts();
  publishFailures();
}

addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
if (location.hash === "#print") void preparePdf();
