/** Draws blocks, and redraws only those that a move of the controls changed. */

import { ChartView, type Plotly } from "./chart";
import { ControlView } from "./controls";
import { attributes, basisTag, element, fill, write } from "./dom";
import type { Explorer } from "./explorer";
import type { Block, Figure } from "./model";
import { TableView } from "./table";

export interface Context {
  plotly: Promise<Plotly>;
  explorer: Explorer;
  charts: Set<ChartView>;
  tables: Set<TableView>;
  /** The blocks that the explorer replaces now, by id. */
  replacements: Map<string, Block>;
}

/** The place of one block. */
export class Slot {
  readonly node = element("div", "rp-block");

  private shown?: Block;
  private shownJson = "";
  private chart?: ChartView;
  private table?: TableView;
  private controls: ControlView[] = [];
  private children: Slot[] = [];

  constructor(private readonly context: Context) {}

  show(given: Block, replaceable = true): void {
    const replacement = replaceable && given.id ? this.context.replacements.get(given.id) : undefined;
    const block = replacement ?? given;
    if (block.type !== this.shown?.type) this.dispose();
    if ("blocks" in block) this.showGroup(block, replaceable && !replacement);
    else if (block !== this.shown) {
      const json = JSON.stringify(block);
      if (json !== this.shownJson) this.draw(block);
      this.shownJson = json;
    }
    this.shown = block;
    for (const control of this.controls) control.refresh();
    attributes(this.node, { "data-block": given.id });
    this.node.hidden = "blocks" in block ? this.children.every(({ node }) => node.hidden) : !this.node.firstChild;
    // Any block with an id may depend on the controls.
    const outdated = this.context.explorer.stale && Boolean(given.id) && !this.holdsControls();
    this.node.classList.toggle("rp-stale", outdated);
    this.node.inert = outdated;
  }

  dispose(): void {
    for (const child of this.children) child.dispose();
    if (this.chart) this.context.charts.delete(this.chart);
    if (this.table) this.context.tables.delete(this.table);
    this.chart?.dispose();
    this.chart = this.table = this.shown = undefined;
    this.shownJson = "";
    this.children = [];
    this.controls = [];
    fill(this.node);
  }

  private holdsControls(): boolean {
    return this.controls.length > 0 || this.children.some((child) => child.holdsControls());
  }

  private showGroup(group: Block & { blocks: Block[] }, replaceable: boolean): void {
    if (!this.shown) {
      const inner = element("div", group.type === "row" ? "rp-row" : "rp-stack");
      if (group.type !== "details") fill(this.node, inner);
      else fill(this.node, Object.assign(element("details", "", element("summary"), inner), { open: group.open }));
    }
    const summary = this.node.querySelector("summary");
    if (group.type === "details" && summary) write(summary, group.summary);
    for (const spare of this.children.splice(group.blocks.length)) {
      spare.dispose();
      spare.node.remove();
    }
    group.blocks.forEach((block, index) => {
      const child = (this.children[index] ??= new Slot(this.context));
      if (!child.node.parentNode) this.node.querySelector(".rp-row, .rp-stack")?.append(child.node);
      child.show(block, replaceable);
    });
  }

  private draw(block: Block): void {
    switch (block.type) {
      case "text": {
        const paragraph = element("p", `rp-${block.tone}`, block.text);
        if (block.tone === "heading") attributes(paragraph, { role: "heading", "aria-level": "3" });
        return fill(this.node, block.text && paragraph);
      }
      case "tiles":
        return fill(this.node, block.figures.length > 0 && tiles(block.figures));
      case "code":
        return fill(this.node, code(block.code, block.title));
      case "chart":
        if (!this.chart) {
          this.chart = new ChartView(this.context.plotly);
          this.context.charts.add(this.chart);
          fill(this.node, this.chart.node);
        }
        return this.chart.show(block);
      case "table":
        if (!this.table) fill(this.node, (this.table = new TableView()).node);
        this.context.tables.add(this.table);
        return this.table.show(block);
      case "controls": {
        this.controls = block.controls.map((control) => new ControlView(control, this.context.explorer));
        const group = element(
          "div",
          "rp-controls",
          block.title && element("div", "rp-block-title", block.title),
          ...this.controls.map(({ node }) => node),
        );
        return fill(this.node, attributes(group, { role: "group", "aria-label": block.title || "Settings" }));
      }
      default:
    }
  }
}

export function tiles(figures: Figure[]): HTMLElement {
  const drawn = figures.map(({ label, value, basis, detail }) =>
    element(
      "div",
      "rp-tile",
      element("div", "rp-label", label),
      element("div", basis === "unknown" ? "rp-value rp-unknown" : "rp-value", value),
      element("div", "rp-detail", detail),
      basis !== value.toLowerCase() && basisTag(basis),
    ),
  );
  return element("div", "rp-tiles", ...drawn);
}

function code(lines: string, title: string): HTMLElement {
  const listing = attributes(element("pre", "", lines), { tabindex: "0" });
  const button = attributes(element("button", "rp-copy", "Copy"), { "aria-live": "polite" });
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(lines);
      write(button, "Copied");
    } catch {
      // Pages served over plain HTTP have no clipboard.
      getSelection()?.selectAllChildren(listing);
      write(button, "Press Ctrl+C");
    }
    setTimeout(() => write(button, "Copy"), 2000);
  };
  button.onclick = () => void copy();
  const heading = title && element("div", "rp-block-title", title);
  return element("div", "", heading, element("div", "rp-listing", listing, button));
}
