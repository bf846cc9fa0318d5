/** What turns out only in the browser not to work: a line in its place, one in the report's head, and a warning. */

import { element } from "../viewer/dom";

const failures: [cell: number, sentence: string][] = [];

/** Says in the report's head that something in `node` is missing. */
export function listFailure(node: Element, sentence: string): void {
  const cell = Number(node.closest<HTMLElement>("[data-rnnprof-cell]")?.dataset.rnnprofCell ?? 0);
  if (failures.some(([at, said]) => at === cell && said === sentence)) return;
  failures.push([cell, sentence]);
  const list = document.querySelector<HTMLElement>(".overview .missing");
  list?.lastElementChild?.append(element("li", "", cell > 0 && `Cell ${cell}: `, sentence));
  list?.removeAttribute("hidden");
}

/** The line to stand in the place of `node`. Its words follow those of `report/draft.py`. */
export function omit(node: Element, what: string, why: string): HTMLElement {
  const sentence = `${what} is not included: ${why.replace(/\.$/, "")}.`;
  listFailure(node, sentence);
  return element("span", "omitted", sentence);
}

/** For `report/pdf.py`, which takes the lack of this to mean that drawing had not finished. */
export function publishFailures(): void {
  document.head.append(Object.assign(element("meta"), { name: "rnnprof-failures", content: JSON.stringify(failures) }));
}
