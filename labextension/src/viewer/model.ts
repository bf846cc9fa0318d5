/** The document that Python builds (`views/document/blocks.py`), once checked. */

export type Value = string | number | boolean | null;
export type Values = ReadonlyMap<string, Value>;
export type Basis = "counted" | "measured" | "predicted" | "unknown" | "";

export interface Figure {
  label: string;
  value: string;
  basis: Basis;
  detail: string;
}

export interface Option {
  value: Value;
  label: string;
}

export interface Control {
  name: string;
  label: string;
  kind: "slider" | "select" | "toggle" | "button";
  value: Value;
  options: Option[];
  help: string;
  /** Why it is switched off, if it is. */
  disabled: string;
  shownWhen: [string, Value[]][];
}

export interface Cell {
  text: string;
  key: number | null;
  bars: { share: number; role: string }[];
  help: string;
}

export interface Column {
  label: string;
  kind: "text" | "number" | "code";
  basis: Basis;
  help: string;
  adds: "flops" | "seconds" | "bytes" | "share" | "weighted" | "";
}

export interface Branch {
  fields: Cell[];
  /** Places among the table's rows. */
  rows: number[];
  branches: Branch[];
  open: boolean;
}

export interface PlotlyFigure {
  data: Record<string, unknown>[];
  layout: Record<string, unknown>;
}

export interface Chart {
  type: "chart";
  title: string;
  figure: PlotlyFigure;
  caption: string;
  basis: Basis;
  height: number;
}

export interface Table {
  type: "table";
  title: string;
  caption: string;
  columns: Column[];
  rows: Cell[][];
  total: Cell[];
  groupings: { title: string; branches: Branch[] }[];
}

export type Content =
  | Chart
  | Table
  | { type: "text"; text: string; tone: string }
  | { type: "tiles"; figures: Figure[] }
  | { type: "code"; code: string; title: string }
  | { type: "details"; summary: string; blocks: Block[]; open: boolean }
  | { type: "row" | "stack"; blocks: Block[] }
  | { type: "controls"; title: string; controls: Control[] };

export type Block = Content & { id: string };

export interface Section {
  title: string;
  blocks: Block[];
}

export interface Profile {
  title: string;
  /** What stands above the verdict. */
  opening: Block[];
  verdict: string;
  figures: Figure[];
  environment: [string, string][];
  sections: Section[];
  grid: string;
}

/** What differs from the document at one position of the controls. */
export interface View {
  values: Values;
  blocks: Block[];
  controls: Control[];
}

export function isShown(control: Control, values: Values): boolean {
  return control.shownWhen.every(([name, allowed]) => allowed.includes(values.get(name) ?? null));
}

export function controlsOf(blocks: Block[]): Control[] {
  return blocks.flatMap((block) =>
    block.type === "controls" ? block.controls : "blocks" in block ? controlsOf(block.blocks) : [],
  );
}
