/** One grouping of a table's rows, as a tree that folds under the mouse and the keyboard. */

import { attributes, element, fill } from "./dom";
import type { Branch, Cell, Table } from "./model";
import { MAX_DRAWN_ROWS, row, type Order } from "./rows";
import { totals } from "./totals";

const PAGE_ROWS = 10;

/** What the reader has asked of the whole table. */
export interface Selection {
  /** The places of the rows that the filter leaves, if there is one. */
  matches?: Set<number>;
  order?: Order;
  allOpen?: boolean;
}

interface Line {
  branch: Branch;
  parent?: Line;
  node: HTMLElement;
}

export class TreeView {
  readonly node = element("tbody");
  readonly folds: boolean;

  /** The branches that the reader has opened or closed. Under a filter, all start open. */
  private readonly chosen = new Map<Branch, boolean>();
  private readonly chosenUnderFilter = new Map<Branch, boolean>();
  private selection: Selection = {};
  private lines: Line[] = [];
  private current?: Branch;

  constructor(
    private readonly table: Table,
    private readonly branches: Branch[],
  ) {
    this.folds = branches.some((branch) => branch.branches.length > 0);
    this.node.onkeydown = (event) => this.press(event);
  }

  draw(selection = this.selection): void {
    if (selection.matches !== this.selection.matches) this.chosenUnderFilter.clear();
    this.selection = selection;
    this.lines = [];
    this.addLines(this.branches, 1);
    const current = this.lines.find(({ branch }) => branch === this.current) ?? this.lines[0];
    if (current && this.folds) current.node.tabIndex = 0;
    fill(this.node, ...this.lines.map(({ node }) => node));
  }

  /** Opens every branch, or goes back to those that were open at first. */
  openAll(open: boolean): void {
    this.chosen.clear();
    this.chosenUnderFilter.clear();
    if (open) for (const branch of within(this.branches)) this.chosen.set(branch, true);
    this.draw();
  }

  private get choices(): Map<Branch, boolean> {
    return this.selection.matches ? this.chosenUnderFilter : this.chosen;
  }

  private addLines(branches: Branch[], level: number, parent?: Line): void {
    const { matches, order, allOpen } = this.selection;
    const shown = branches.flatMap((branch) => this.figures(branch));
    if (order) shown.sort((one, other) => order(one.cells, other.cells));
    for (const { branch, cells, note } of shown) {
      if (this.lines.length >= MAX_DRAWN_ROWS) return;
      const line = { branch, parent, node: row(cells, this.table.columns) };
      const open = allOpen ?? this.choices.get(branch) ?? (Boolean(matches) || branch.open);
      const name = line.node.cells[0];
      if (note) name?.append(" ", element("span", "rp-partial", note));
      this.lines.push(line);
      if (!this.folds) continue;
      const holds = branch.branches.some((inner) => !matches || rowsOf(inner).some((place) => matches.has(place)));
      attributes(line.node, { tabindex: "-1", "aria-level": String(level), "aria-expanded": holds ? `${open}` : "" });
      name?.style.setProperty("--rp-depth", String(level - 1));
      line.node.onclick = () => getSelection()?.type !== "Range" && this.fold(line, !open);
      if (open) this.addLines(branch.branches, level + 1, line);
    }
  }

  /** Those of the branch's rows that the filter leaves, if any. */
  private figures(branch: Branch): { branch: Branch; cells: Cell[]; note?: string }[] {
    const { matches } = this.selection;
    const all = matches ? rowsOf(branch) : [];
    const left = all.filter((place) => matches?.has(place)).map((place) => this.table.rows[place] ?? []);
    if (left.length === all.length) return [{ branch, cells: branch.fields }];
    if (!left.length) return [];
    return [
      { branch, cells: totals(left, this.table.columns, branch.fields), note: `${left.length} of ${all.length}` },
    ];
  }

  private fold(line: Line, open: boolean, branches = [line.branch]): void {
    for (const branch of branches) this.choices.set(branch, open);
    this.draw();
    this.focus(this.lines.find(({ branch }) => branch === line.branch));
  }

  private focus(line?: Line): void {
    if (!line) return;
    for (const { node } of this.lines) node.tabIndex = node === line.node ? 0 : -1;
    this.current = line.branch;
    line.node.focus({ preventScroll: true });
    // The name is always in view sideways, so this scrolls only up or down.
    const scroller = this.node.closest(".rp-scroller");
    const left = scroller?.scrollLeft ?? 0;
    line.node.firstElementChild?.scrollIntoView({ block: "nearest" });
    scroller?.scrollTo({ left });
  }

  /** An arrow that has no branch to open or close scrolls the columns, as it does in any table. */
  private press(event: KeyboardEvent): void {
    const index = this.lines.findIndex(({ node }) => node === event.target);
    const line = this.lines[index];
    if (!line || event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) return;
    const { key } = event;
    const [state, last] = [line.node.ariaExpanded, this.lines.length - 1];
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: PAGE_ROWS, PageUp: -PAGE_ROWS, Home: -last, End: last }[key];
    if (step !== undefined) this.focus(this.lines[Math.min(Math.max(index + step, 0), last)]);
    else if (key === "Enter" || key === " ") this.fold(line, state === "false");
    else if (key === "*") this.fold(line, true, within([line.branch]));
    else if (key === "ArrowRight" && state === "false") this.fold(line, true);
    else if (key !== "ArrowLeft" || this.node.closest(".rp-scroller")?.scrollLeft) return;
    else if (state === "true") this.fold(line, false);
    else this.focus(line.parent);
    event.preventDefault();
  }
}

function within(branches: Branch[]): Branch[] {
  return branches.flatMap((branch) => [branch, ...within(branch.branches)]);
}

function rowsOf(branch: Branch): number[] {
  return [...new Set(within([branch]).flatMap(({ rows }) => rows))];
}
