/**
 * Decides what the controls show: the kernel's answer while there is one, and stored positions otherwise.
 *
 * One move is with the kernel at a time, and later ones are merged. If no answer comes in time, the panel shows the
 * stored position, or blurs the figures that are out of date.
 */

import { list, number, reason, record, text, value } from "./checks";
import { Grid } from "./grid";
import type { Link, Message } from "./link";
import { isShown, type Control, type Value, type View } from "./model";
import { parseBlocks, parseControl } from "./parse";

const PATIENCE_MS = 400;
const POLL_MS = 500;

export class Explorer {
  /** The blocks on show. They are true for `view.values`, which lag `values` while the kernel works. */
  view: View;
  values: Map<string, Value>;
  live = false;
  /** The blocks are not true for the controls, and will not be at once. */
  stale = false;
  notice = "";
  progress?: { name: string; share: number; text: string };
  /** Why the button that was last pressed came to nothing. It stands until the next move or press. */
  failure?: { name: string; text: string };

  private grid: Grid;
  private link?: Link;
  private greeted = false;
  private unsent = new Map<string, Value>();
  private asked = "";
  private overdue = false;
  private patience?: number;

  constructor(
    private readonly starting: Control[],
    packedGrid: string,
    private readonly changed: () => void,
  ) {
    this.values = new Map(starting.filter(({ kind }) => kind !== "button").map((each) => [each.name, each.value]));
    this.view = { values: new Map(this.values), blocks: [], controls: [] };
    try {
      this.grid = new Grid(packedGrid, starting);
    } catch (error) {
      this.grid = new Grid("", starting);
      this.notice = `The saved settings cannot be used: ${reason(error)}.`;
    }
  }

  /** A control as it stands now. Without a kernel, it offers only what was stored. */
  control(start: Control): Control {
    const control = this.view.controls.find(({ name }) => name === start.name) ?? start;
    const current = this.values.get(control.name) ?? null;
    let options = control.kind === "toggle" ? [false, true].map((is) => ({ value: is, label: "" })) : control.options;
    if (!this.live) {
      const stored = this.grid.valuesOf(control.name).add(current);
      options = options.filter((option) => stored.has(option.value));
    }
    if (control.kind !== "button" && !options.some((option) => option.value === current)) {
      const after = options.findIndex((option) => typeof option.value === "number" && option.value > Number(current));
      options = [...options];
      options.splice(after < 0 ? options.length : after, 0, { value: current, label: String(current) });
    }
    return { ...control, options, value: current };
  }

  connect(link: Link, signal: AbortSignal): void {
    this.link = link;
    this.greeted = false;
    link.listen((message) => this.receive(message), signal);
    // A kernel that restarts or dies tells its widgets nothing.
    const poll = setInterval(() => this.checkLink(), POLL_MS);
    signal.addEventListener("abort", () => clearInterval(poll));
    this.checkLink();
  }

  move(name: string, to: Value): void {
    this.checkLink();
    this.values.set(name, to);
    this.unsent.set(name, to);
    this.notice = "";
    this.failure = undefined;
    if (this.live) this.ask();
    else this.showStored(name);
    this.changed();
  }

  press(name: string): void {
    this.notice = "";
    this.failure = undefined;
    this.progress = { name, share: 0, text: "Waiting for the kernel…" };
    if (!this.link?.send({ kind: "act", name })) this.disconnect();
    this.changed();
  }

  private checkLink(): void {
    if (!this.link?.isOpen()) {
      this.greeted = false;
      if (this.live) this.disconnect();
    } else if (!this.greeted) {
      this.greeted = this.link.send({ kind: "hello" });
    }
  }

  private disconnect(): void {
    this.live = false;
    this.progress = undefined;
    this.stopWaiting();
    const moved = [...this.values].find(([name, is]) => this.view.values.get(name) !== is);
    if (moved) this.showStored(moved[0]);
    this.changed();
  }

  /** One question is out at a time, so a fast drag costs the kernel only the positions it has time for. */
  private ask(): void {
    if (this.overdue) this.showWaiting();
    if (this.asked) return;
    this.patience = setTimeout(() => this.showWaiting(), PATIENCE_MS);
    this.asked = Math.random().toString(36);
    if (this.link?.send({ kind: "move", ticket: this.asked, changes: Object.fromEntries(this.unsent) })) {
      this.unsent.clear();
    } else this.disconnect();
  }

  private receive(message: Message): void {
    if (message.kind === "progress") {
      this.progress = { name: text(message.name), share: number(message.share), text: text(message.text) };
    } else if (message.kind === "done") {
      this.progress = undefined;
      this.failure = { name: text(message.name), text: text(message.error) };
    } else if (message.kind === "view") {
      this.live = true;
      if (message.ticket === this.asked) this.stopWaiting();
      const values = new Map(Object.entries(record(message.values)).map(([name, is]) => [name, value(is)]));
      const error = text(message.error);
      if (!error) {
        this.view = { values, blocks: parseBlocks(message.blocks), controls: list(message.controls).map(parseControl) };
      }
      this.notice = error;
      if (this.unsent.size) this.ask();
      else if (!this.asked) {
        this.values = new Map(values);
        this.stale = Boolean(error);
      }
    } else return;
    this.changed();
  }

  private stopWaiting(): void {
    this.asked = "";
    this.overdue = false;
    clearTimeout(this.patience);
  }

  private showWaiting(): void {
    this.overdue = true;
    const stored = this.attempt(() => this.grid.exact(this.values));
    if (stored) this.view = stored;
    this.stale = !stored;
    this.notice = stored ? "" : "Waiting for the kernel…";
    this.changed();
  }

  private showStored(moved: string): void {
    const wanted = this.values;
    this.view = this.attempt(() => this.grid.nearest(wanted, moved)) ?? this.view;
    this.values = new Map(this.view.values);
    // Should a kernel answer later, it follows what is on show.
    this.unsent = new Map(this.values);
    this.stale = false;
    const shifted = this.starting
      .filter((each) => wanted.get(each.name) !== this.values.get(each.name) && isShown(each, this.values))
      .map((each) => this.control(each))
      .map((each) => `${each.label} is now ${describe(each)}`);
    if (shifted.length) this.notice ||= `Showing the nearest saved setting: ${shifted.join("; ")}.`;
  }

  private attempt(find: () => View | undefined): View | undefined {
    try {
      return find();
    } catch (error) {
      this.notice = `That saved setting cannot be shown: ${reason(error)}.`;
      return undefined;
    }
  }
}

/** A control's value in words. */
export function describe(control: Control): string {
  if (control.kind === "toggle") return control.value ? "on" : "off";
  return control.options.find((option) => option.value === control.value)?.label ?? String(control.value);
}
