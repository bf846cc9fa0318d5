/** A table block, which keeps its order and filter when its rows are replaced. */

import { attributes, basisTag, element, fill, write } from "./dom";
import type { Cell, Column, Table } from "./model";

const FILTER_FROM_ROWS = 16;
const MAX_DRAWN_ROWS = 2000;
const collator = new Intl.Collator(undefined, { numeric: true });

export class TableView {
  readonly node: HTMLElement;

  private readonly heading = element("div", "rp-block-title");
  private readonly filter = attributes(element("input", "rp-filter"), { type: "search", placeholder: "Filter rows" });
  private readonly count = element("span", "rp-count");
  private readonly head = element("tr");
  private readonly body = element("tbody");
  private readonly foot = element("tfoot");
  private readonly scroller: HTMLElement;
  private readonly caption = element("div", "rp-caption");
  private table?: Table;
  private order?: { column: number; sign: number };

  constructor() {
    const table = element("table", "", element("thead", "", this.head), this.body, this.foot);
    this.scroller = attributes(element("div", "rp-scroller", table), { tabindex: "0", role: "group" });
    const bar = element("div", "rp-block-bar", this.heading, this.count, this.filter);
    this.node = element("div", "rp-table", bar, this.scroller, this.caption);
    this.filter.ariaLabel = "Filter rows";
    this.filter.oninput = () => this.drawRows();
  }

  show(table: Table): void {
    this.table = table;
    write(this.heading, table.title);
    write(this.caption, table.caption);
    this.scroller.ariaLabel = table.title || "Table";
    this.filter.hidden = table.rows.length < FILTER_FROM_ROWS;
    this.node.classList.toggle("rp-long", !this.filter.hidden);
    fill(this.head, ...table.columns.map((column, index) => this.header(column, index)));
    fill(this.foot, table.total.length > 0 && row(table.total, table.columns));
    this.drawRows();
  }

  private header(column: Column, index: number): HTMLElement {
    const button = element("button", "", element("span", "rp-sort", column.label), basisTag(column.basis));
    button.onclick = () => {
      const first = column.kind === "number" ? -1 : 1;
      // A third press brings back the order given, which is usually the order in which layers ran.
      if (this.order?.column !== index) this.order = { column: index, sign: first };
      else this.order = this.order.sign === first ? { column: index, sign: -first } : undefined;
      this.drawRows();
    };
    return attributes(element("th", `rp-${column.kind}`, button), { scope: "col", title: column.help });
  }

  private drawRows(): void {
    const { table, order } = this;
    if (!table) return;
    const sought = this.filter.hidden ? "" : this.filter.value.toLowerCase();
    const rows = table.rows.filter((cells) => cells.some((cell) => cell.text.toLowerCase().includes(sought)));
    if (order) {
      const numeric = table.columns[order.column]?.kind === "number";
      rows.sort((one, other) => compare(one[order.column], other[order.column], numeric, order.sign));
    }
    [...this.head.children].forEach((header, index) => {
      header.ariaSort = order?.column !== index ? null : order.sign > 0 ? "ascending" : "descending";
    });
    const drawn = rows.slice(0, MAX_DRAWN_ROWS);
    fill(this.body, ...drawn.map((cells) => row(cells, table.columns)));
    const all = `${table.rows.length.toLocaleString("en")} rows`;
    const some = drawn.length < table.rows.length ? `${drawn.length.toLocaleString("en")} of ${all}` : all;
    write(this.count, this.filter.hidden ? "" : some);
  }
}

function compare(one: Cell | undefined, other: Cell | undefined, numeric: boolean, sign: number): number {
  if (!numeric) return sign * collator.compare(one?.text ?? "", other?.text ?? "");
  const [a, b] = [one?.key ?? null, other?.key ?? null];
  return a === null || b === null ? Number(a === null) - Number(b === null) : sign * (a - b);
}

function row(cells: Cell[], columns: Column[]): HTMLElement {
  const drawn = cells.map((cell, index) => {
    const node = element("td", `rp-${columns[index]?.kind ?? "text"}`, cell.text, cell.bars.length > 0 && bars(cell));
    if (cell.help) node.title = cell.help;
    return node;
  });
  return element("tr", "", ...drawn);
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
