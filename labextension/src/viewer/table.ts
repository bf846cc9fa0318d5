/** A table block, which keeps its order and filter when its rows are replaced. */

import { attributes, basisTag, element, fill, write } from "./dom";
import type { Column, Table } from "./model";
import { MAX_DRAWN_ROWS, orderBy, row } from "./rows";
import { plainCell, totals } from "./totals";
import { TreeView, type Selection } from "./tree";

const FILTER_FROM_ROWS = 16;

export class TableView {
  readonly node: HTMLElement;

  private readonly heading = element("div", "rp-block-title");
  private readonly views = attributes(element("div", "rp-views"), { role: "group", "aria-label": "Show as" });
  private readonly opener = element("button", "rp-opener", "Open all");
  private readonly filter = attributes(element("input", "rp-filter"), { type: "search", placeholder: "Filter rows" });
  private readonly count = attributes(element("span", "rp-count"), { "aria-live": "polite" });
  private readonly head = element("tr");
  private readonly body = element("tbody");
  private readonly foot = element("tfoot");
  private readonly grid = element("table", "", element("thead", "", this.head), this.foot);
  private readonly scroller = attributes(element("div", "rp-scroller", this.grid), { tabindex: "0", role: "group" });
  private readonly caption = element("div", "rp-caption");
  private table?: Table;
  private trees: TreeView[] = [];
  /** The place of the grouping that is shown. One past the last is the rows themselves. */
  private view = 0;
  private order?: { column: number; sign: number };
  private matches?: Set<number>;
  private printing = false;

  constructor() {
    const bar = element("div", "rp-block-bar", this.heading, this.views, this.opener, this.count, this.filter);
    this.node = element("div", "rp-table", bar, this.scroller, this.caption);
    this.filter.ariaLabel = "Filter rows";
    this.filter.oninput = () => this.match();
    this.opener.onclick = () => {
      this.opener.ariaPressed = String(this.opener.ariaPressed !== "true");
      for (const tree of this.trees) tree.openAll(this.opener.ariaPressed === "true");
    };
  }

  show(table: Table): void {
    this.table = table;
    this.trees = table.groupings.map(({ branches }) => new TreeView(table, branches));
    write(this.heading, table.title);
    write(this.caption, table.caption);
    this.scroller.ariaLabel = table.title || "Table";
    this.filter.hidden = table.rows.length < FILTER_FROM_ROWS && !this.trees.length;
    this.opener.ariaPressed = "false";
    this.views.hidden = !this.trees.length;
    this.node.classList.toggle("rp-long", !this.filter.hidden);
    this.node.classList.toggle("rp-grouped", !this.views.hidden);
    fill(
      this.views,
      ...[...table.groupings.map(({ title }) => title), "List"].map((title, at) => this.choice(title, at)),
    );
    fill(this.head, ...table.columns.map((column, index) => this.header(column, index)));
    this.match();
  }

  /** Paper cannot be clicked, so it gets every grouping, all open. */
  setPrinting(printing: boolean): void {
    this.printing = printing;
    this.drawRows();
  }

  private choice(title: string, view: number): HTMLElement {
    const button = element("button", "", title);
    button.onclick = () => {
      this.view = view;
      this.drawRows();
    };
    return button;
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

  /** A row stays if its names, and not its figures, hold every word. */
  private match(): void {
    const words = this.filter.hidden ? null : this.filter.value.toLowerCase().match(/\S+/g);
    const { rows = [], columns = [] } = this.table ?? {};
    const places = rows.flatMap((cells, place) => {
      const names = cells.filter((_, index) => columns[index]?.kind !== "number").map(({ text }) => text.toLowerCase());
      return words?.every((word) => names.some((name) => name.includes(word))) ? [place] : [];
    });
    this.matches = words ? new Set(places) : undefined;
    this.drawRows();
  }

  private drawRows(): void {
    const { table, order, matches } = this;
    if (!table) return;
    const selection: Selection = {
      matches,
      order: order && orderBy(order.column, table.columns[order.column]?.kind === "number", order.sign),
      allOpen: this.printing || undefined,
    };
    [...this.head.children].forEach((header, index) => {
      header.ariaSort = order?.column !== index ? null : order.sign > 0 ? "ascending" : "descending";
    });
    [...this.views.children].forEach((button, index) => (button.ariaPressed = String(index === this.view)));
    const tree = this.trees[this.printing ? 0 : this.view];
    const rows = table.rows.filter((_, place) => matches?.has(place) ?? true);
    if (selection.order) rows.sort(selection.order);
    const listed = tree ? [] : rows.slice(0, MAX_DRAWN_ROWS);
    fill(this.body, ...listed.map((cells) => row(cells, table.columns)));
    for (const old of [...this.grid.tBodies]) old.remove();
    this.foot.before(...(tree ? this.drawTrees(table, this.printing ? this.trees : [tree], selection) : [this.body]));
    this.opener.hidden = !tree?.folds;
    attributes(this.grid, { role: tree?.folds ? "treegrid" : "", "aria-label": tree?.folds ? table.title : "" });

    const adds = matches && rows.length > 0 && table.columns.some((column) => column.adds);
    const label = plainCell(`Matching “${this.filter.value.trim()}”`);
    const sums = adds && row(totals(rows, table.columns, [label]), table.columns);
    fill(this.foot, sums, table.total.length > 0 && row(table.total, table.columns));
    const [left, all] = [tree ? rows.length : listed.length, table.rows.length];
    const some = left < all ? `${left.toLocaleString("en")} of ` : "";
    write(this.count, this.filter.hidden ? "" : `${some}${all.toLocaleString("en")} rows`);
  }

  private drawTrees(table: Table, trees: TreeView[], selection: Selection): HTMLElement[] {
    return trees.flatMap((tree, index) => {
      tree.draw(selection);
      const title = element("td", "", table.groupings[index]?.title);
      title.colSpan = table.columns.length;
      return index ? [element("tbody", "rp-subheading", element("tr", "", title)), tree.node] : [tree.node];
    });
  }
}
