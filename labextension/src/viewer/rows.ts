/** Draws and orders the rows of a table. */

import { element } from "./dom";
import type { Cell, Column } from "./model";

export type Order = (one: Cell[], other: Cell[]) => number;

export const MAX_DRAWN_ROWS = 2000;
const LONG_NAME = { code: 14, text: 20 };
const SENTENCES_FROM = 60; // Characters.
const collator = new Intl.Collator(undefined, { numeric: true });

/** Unknown figures come last whatever the sign. */
export function orderBy(column: number, numeric: boolean, sign: number): Order {
  return (one, other) => {
    if (!numeric) return sign * collator.compare(one[column]?.text ?? "", other[column]?.text ?? "");
    const [a, b] = [one[column]?.key ?? null, other[column]?.key ?? null];
    return a === null || b === null ? Number(a === null) - Number(b === null) : sign * (a - b);
  };
}

export function row(cells: Cell[], columns: Column[]): HTMLTableRowElement {
  const drawn = cells.map((cell, index) => {
    const kind = columns[index]?.kind ?? "text";
    const text = kind === "text" || (index === 0 && kind === "code") ? breakable(cell.text, kind) : [cell.text];
    const node = element("td", `rp-${kind}`, ...text, cell.bars.length > 0 && bars(cell));
    node.dataset.label = [columns[index]?.label, columns[index]?.basis].filter(Boolean).join(", ");
    if (kind === "text" && cell.text.length >= SENTENCES_FROM) node.classList.add("rp-sentences");
    if (cell.help) node.title = cell.help;
    return node;
  });
  return element("tr", "", ...drawn);
}

/** A long name wraps between its words. */
function breakable(name: string, kind: keyof typeof LONG_NAME): (Node | string)[] {
  return name.length < LONG_NAME[kind] || (kind === "text" && name.includes(" "))
    ? [name]
    : name.split(/(?<=[._])|(?<=[a-z])(?=[A-Z])/).flatMap((part) => [part, element("wbr")]);
}

function bars(cell: Cell): HTMLElement {
  const segments = cell.bars.map(({ share, role }) => {
    const segment = element("span");
    segment.style.width = `${100 * share}%`;
    segment.style.background = `var(--rnnprof-${role})`;
    return segment;
  });
  return element("span", "rp-bars", ...segments);
}
