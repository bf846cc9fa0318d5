/**
 * Fits the notebook's parts to paper, which cannot scroll. If anything were wider than the page, the browser would
 * shrink every page and then cut what is left. So a wide table is continued below, some columns at a time, and anything
 * else that is too wide is shrunk alone. All of it shows only under `.rp-printing`.
 */

import { element } from "../viewer/dom";

// A table that needs no smaller a scale than this stays whole.
const SMALLEST_WHOLE = 0.8;
const SLACK_PX = 2;

const all = (selector: string, root: ParentNode = document) => [...root.querySelectorAll<HTMLElement>(selector)];

export function fitToPaper(): void {
  for (const node of all(".prose *:not(svg *, .figure, .figure *)").filter(scrolls)) node.classList.add("rp-unfolded");
  for (const block of all(".prose")) {
    for (const table of block.querySelectorAll<HTMLTableElement>("table:not(table table, .rp-split, .rp-piece)")) {
      const room = block.getBoundingClientRect().right - table.getBoundingClientRect().left;
      if (table.getBoundingClientRect().width * SMALLEST_WHOLE > room) split(table, room);
    }
  }
  // The innermost first, so that prose keeps its size beside a wide formula.
  for (const selector of [".prose :is(table, .rp-display), .rp-scroller table", ".prose"])
    all(selector).forEach(shrink);
}

function scrolls(node: HTMLElement): boolean {
  const overflows = node.scrollHeight > node.clientHeight + SLACK_PX || node.scrollWidth > node.clientWidth + SLACK_PX;
  return node.clientHeight > 0 && overflows && getComputedStyle(node).overflow !== "visible";
}

function shrink(node: HTMLElement): void {
  const edge = (node.closest(".prose, .rp-scroller") ?? node).getBoundingClientRect().right;
  const { left, width } = node.getBoundingClientRect();
  const needed = (width * node.scrollWidth) / (node.clientWidth || Infinity);
  if (node.classList.contains("rp-shrunk") || needed <= edge - left + SLACK_PX) return;
  node.style.setProperty("--rp-scale", String((0.98 * (edge - left)) / needed));
  node.classList.add("rp-shrunk");
}

/** Puts pieces after the table, each with its row headings and as many columns as fit. */
function split(table: HTMLTableElement, room: number): void {
  const rows = [...table.rows];
  const taken: number[] = [];
  const cells = rows.map((row, y) => {
    let x = 0;
    return [...row.cells].map((cell) => {
      while ((taken[x] ?? 0) > y) x++;
      const from = x;
      for (; x < from + cell.colSpan; x++) taken[x] = y + cell.rowSpan;
      return { cell, from, to: x };
    });
  });
  const widths = taken.map(() => 0);
  for (const { cell, from, to } of cells.flat()) {
    const share = cell.getBoundingClientRect().width / (to - from);
    for (let x = from; x < to; x++) widths[x] = Math.max(widths[x] ?? 0, share);
  }
  const span = (from: number, to: number) => widths.slice(from, to).reduce((sum, each) => sum + each, 0);
  let headings = cells.flat().find(({ cell }) => cell.tagName === "TD")?.from || 1;
  // A table that is numbered 0, 1, 2 names its rows in its first column.
  const numbered = rows.every(
    (row) => row.parentElement === table.tHead || /^(\d+|\.+)$/.test(row.cells[0]?.innerText ?? ""),
  );
  if (numbered && headings === 1) headings = 2;
  while (headings > 0 && span(0, headings) > room / 2) headings--;

  const pieces = [];
  for (let first = headings, end = first + 1; first < widths.length; first = end++) {
    while (end < widths.length && span(0, headings) + span(first, end + 1) <= room) end++;
    const piece = table.cloneNode(false) as HTMLTableElement;
    piece.classList.add("rp-piece", "rp-print");
    const note = element("caption", "omitted", "More columns of the table above");
    piece.append(first > headings ? note : (table.caption?.cloneNode(true) ?? ""));
    for (const [y, row] of rows.entries()) {
      if (row.parentNode !== rows[y - 1]?.parentNode) piece.append(row.parentNode?.cloneNode(false) ?? "");
      const copy = piece.lastElementChild?.appendChild(row.cloneNode(false));
      for (const { cell, from, to } of cells[y] ?? []) {
        const within = (start: number, stop: number) => Math.max(0, Math.min(to, stop) - Math.max(from, start));
        const colSpan = within(0, headings) + within(first, end);
        if (colSpan) copy?.appendChild(Object.assign(cell.cloneNode(true), { colSpan }));
      }
    }
    pieces.push(piece);
  }
  table.after(...pieces);
  table.classList.add("rp-split");
}
