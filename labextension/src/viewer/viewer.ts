/**
 * The panel: findings, then sections as tabs. It is the same in its three hosts: `lab/`, `widget/` and `report/`.
 *
 * Python owns every formula and chart, and describes a profile as a document (`views/document/blocks.py`). The only
 * figures worked out here are the totals for a table's filter. Charts use the bundled cartesian build of plotly.js, so
 * they do not depend on the installed plotly's version.
 *
 * It also runs in untrusted notebooks. So it checks every field, makes only text nodes (eslint forbids `innerHTML`),
 * and removes from figures whatever could fetch. Names in plotly labels have been through `blocks.literal`.
 */

import { Slot, tiles, type Context } from "./blocks";
import type { Plotly } from "./chart";
import { reason } from "./checks";
import { attributes, element, fill, uniqueId, write } from "./dom";
import { Explorer } from "./explorer";
import { awaitLink } from "./link";
import { controlsOf, type Block, type Profile } from "./model";
import { parseProfile } from "./parse";
import { isDark, watchTheme } from "./theme";
import style from "./viewer.css";

const LIVE = "Figures come from the running kernel.";
const SAVED = "No kernel is answering. The charts and sliders work from the settings that were saved.";
const OFFLINE = "The controls work from saved data, and offer the settings it holds.";

export interface Mounted {
  /** Draws every section at once for printing, or goes back to tabs. */
  setPrinting(printing: boolean): void;
  dispose(): void;
}

/** Shows a stored document in `host`, or says there why it cannot be shown. */
export function mount(host: HTMLElement, stored: unknown, plotly: Promise<Plotly>): Mounted {
  addStyle();
  try {
    const viewer = new Viewer(parseProfile(stored), plotly);
    fill(host, viewer.node);
    const { panel } = stored as { panel?: unknown };
    if (typeof panel === "string") viewer.follow(panel);
    return viewer;
  } catch (error) {
    return showProblem(host, `This profile cannot be shown: ${reason(error)}.`);
  }
}

export function showProblem(host: HTMLElement, message: string, wayOut?: HTMLElement): Mounted {
  addStyle();
  const alert = attributes(element("p", "rp-warning", message), { role: "alert" });
  const node = element("div", "rnnprof", alert, wayOut !== undefined && element("div", "", wayOut));
  node.dataset.theme = isDark() ? "dark" : "light";
  fill(host, node);
  return { setPrinting: () => undefined, dispose: () => node.remove() };
}

function addStyle(): void {
  if (document.getElementById("rnnprof-style")) return;
  document.head.append(attributes(element("style", "", style), { id: "rnnprof-style" }));
}

interface Page {
  tab: HTMLButtonElement;
  node: HTMLElement;
  slot: Slot;
  content: Block;
}

class Viewer implements Mounted {
  readonly node: HTMLElement;

  private readonly closing = new AbortController();
  private readonly badge = element("span", "rp-badge");
  private readonly statuses: HTMLElement[] = [];
  private readonly context: Context;
  private readonly opening: Slot;
  private readonly pages: Page[];
  private opened: HTMLDetailsElement[] = [];

  constructor(profile: Profile, plotly: Promise<Plotly>) {
    const controls = controlsOf(profile.sections.flatMap((section) => section.blocks));
    const explorer = new Explorer(controls, profile.grid, () => this.refresh());
    this.context = { plotly, explorer, charts: new Set(), tables: new Set(), replacements: new Map() };
    this.opening = new Slot(this.context);
    this.opening.show({ id: "", type: "stack", blocks: profile.opening });
    this.pages = profile.sections.map(({ title, blocks }) => this.makePage(title, blocks));
    const tabs = attributes(element("div", "rp-tabs", ...this.pages.map(({ tab }) => tab)), { role: "tablist" });
    tabs.hidden = this.pages.length < 2;
    tabs.onkeydown = (event) => this.stepTabs(event);
    this.node = element(
      "section",
      "rnnprof",
      element("div", "rp-header", element("span", "rp-title", profile.title), this.badge),
      profile.opening.length > 0 && element("div", "rp-opening", this.opening.node),
      element("p", "rp-verdict", profile.verdict),
      profile.figures.length > 0 && tiles(profile.figures),
      tabs,
      ...this.pages.map(({ node }) => node),
      element("p", "rp-environment", profile.environment.map((pair) => pair.join(": ")).join(" · ")),
    );
    this.node.ariaLabel = profile.title;
    // In a notebook, a plain key would otherwise also move, change or delete the cell.
    this.node.onkeydown = (event) => {
      const command = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
      if (!command && event.key !== "Escape") event.stopPropagation();
    };
    watchTheme(() => this.applyTheme(), this.closing.signal);
    this.applyTheme();
    this.select(this.pages[0]);
    this.refresh();
    // Each tab with controls has its own line, under the last of them.
    for (const { node } of this.pages) {
      const status = attributes(element("p", "rp-status"), { role: "status" });
      [...node.querySelectorAll(".rp-controls")].at(-1)?.after(status);
      this.statuses.push(status);
    }
    this.refresh();
  }

  follow(panel: string): void {
    const { signal } = this.closing;
    awaitLink(panel, (link) => this.context.explorer.connect(link, signal), signal);
  }

  setPrinting(printing: boolean): void {
    if (printing) this.opened.push(...this.node.querySelectorAll<HTMLDetailsElement>("details:not([open])"));
    for (const details of this.opened) details.open = printing;
    if (!printing) this.opened = [];
    for (const table of this.context.tables) table.setPrinting(printing);
    this.applyTheme();
    for (const chart of this.context.charts) chart.draw();
  }

  dispose(): void {
    this.closing.abort();
    this.opening.dispose();
    for (const { slot } of this.pages) slot.dispose();
    this.node.remove();
  }

  private makePage(title: string, blocks: Block[]): Page {
    const [tabId, pageId] = [uniqueId(), uniqueId()];
    const slot = new Slot(this.context);
    const node = element("div", "rp-page", element("div", "rp-page-title", title), slot.node);
    const page: Page = {
      tab: attributes(element("button", "rp-tab", title), { role: "tab", id: tabId, "aria-controls": pageId }),
      node: attributes(node, { role: "tabpanel", id: pageId, "aria-labelledby": tabId }),
      slot,
      content: { id: "", type: "stack", blocks },
    };
    page.tab.onclick = () => this.select(page);
    return page;
  }

  private select(chosen?: Page): void {
    for (const page of this.pages) {
      page.tab.ariaSelected = String(page === chosen);
      page.tab.tabIndex = page === chosen ? 0 : -1;
      page.node.classList.toggle("rp-current", page === chosen);
    }
  }

  private stepTabs(event: KeyboardEvent): void {
    const index = this.pages.findIndex(({ tab }) => tab === event.target);
    const target = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    const page = this.pages.at(target % this.pages.length);
    this.select(page);
    page?.tab.focus();
  }

  private applyTheme(): void {
    const theme = isDark() ? "dark" : "light";
    if (this.node.dataset.theme === theme) return;
    this.node.dataset.theme = theme;
    for (const chart of this.context.charts) chart.redraw();
  }

  private refresh(): void {
    const { live, notice, view } = this.context.explorer;
    this.context.replacements = new Map(view.blocks.map((block) => [block.id, block]));
    for (const { slot, content } of this.pages) slot.show(content);
    this.node.dataset.state = live ? "live" : "saved";
    write(this.badge, live ? "Live" : "From saved data");
    this.badge.title = live ? LIVE : SAVED;
    for (const status of this.statuses) {
      const hasSlider = status.previousElementSibling?.querySelector(".rp-slider");
      write(status, notice || (live || !hasSlider ? "" : OFFLINE));
      status.classList.toggle("rp-notice", Boolean(notice));
    }
  }
}
