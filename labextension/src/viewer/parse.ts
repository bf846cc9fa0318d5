/** Turns the stored form into a checked document, or throws an error whose message suits a reader. */

import { list, number, oneOf, record, text, unpack, value } from "./checks";
import type { Basis, Block, Branch, Cell, Content, Control, Figure, Profile } from "./model";

const VERSION = 1;
const MAX_DEPTH = 12;
const MAX_TREE_DEPTH = 32;

export function parseProfile(stored: unknown): Profile {
  const data = record(stored);
  if (data.format !== "rnnprof.document") throw new Error("it is not an rnnprof output");
  if (number(data.version) > VERSION) throw new Error("it was saved by a newer jupyter_rnnprof; upgrade to see it");
  const findings = record(data.findings);
  return {
    title: text(data.title),
    opening: data.opening ? parseBlocks(unpack(text(data.opening))) : [],
    verdict: text(findings.verdict),
    figures: list(findings.figures).map(parseFigure),
    environment: list(data.environment).map((pair) => [text(list(pair)[0]), text(list(pair)[1])]),
    sections: list(unpack(text(data.sections)))
      .map(record)
      .map((section) => ({ title: text(section.title), blocks: parseBlocks(section.blocks) })),
    grid: text(data.grid),
  };
}

export function parseBlocks(items: unknown, depth = 0): Block[] {
  if (depth > MAX_DEPTH) throw new Error("its blocks are nested too deeply");
  return list(items)
    .map(record)
    .map((data) => ({ id: text(data.id), ...parseContent(data, depth) }));
}

export function parseControl(item: unknown): Control {
  const data = record(item);
  return {
    name: text(data.name),
    label: text(data.label),
    kind: oneOf(data.kind, ["slider", "toggle", "button"], "select"),
    value: value(data.value),
    options: list(data.options)
      .map(record)
      .map((option) => ({ value: value(option.value), label: text(option.label) || String(value(option.value)) })),
    help: text(data.help),
    disabled: text(data.disabled),
    shownWhen: Object.entries(record(data.shown_when)).map(([name, allowed]) => [name, list(allowed).map(value)]),
  };
}

function parseContent(data: Record<string, unknown>, depth: number): Content {
  const title = text(data.title);
  const caption = text(data.caption);
  switch (data.type) {
    case "text":
      return {
        type: "text",
        text: text(data.text),
        tone: oneOf(data.tone, ["heading", "lead", "muted", "note", "warning"], "plain"),
      };
    case "tiles":
      return { type: "tiles", figures: list(data.figures).map(parseFigure) };
    case "chart": {
      const parts = record(data.figure);
      const figure = { data: list(parts.data).map(record), layout: record(parts.layout) };
      const height = Math.min(Math.max(number(data.height), 60), 4000);
      return { type: "chart", title, caption, figure, height, basis: parseBasis(data.basis) };
    }
    case "table":
      return {
        type: "table",
        title,
        caption,
        columns: list(data.columns)
          .map(record)
          .map((column) => ({
            label: text(column.label),
            kind: oneOf(column.kind, ["number", "code"], "text"),
            basis: parseBasis(column.basis),
            help: text(column.help),
            adds: oneOf(column.adds, ["flops", "seconds", "bytes", "share", "weighted"], ""),
          })),
        rows: list(data.rows).map((row) => list(row).map(parseCell)),
        total: list(data.total).map(parseCell),
        groupings: list(data.groupings ?? [])
          .map(record)
          .map((grouping) => ({ title: text(grouping.title), branches: parseBranches(grouping.branches, 0) })),
      };
    case "code":
      return { type: "code", title, code: text(data.code) };
    case "details":
      return {
        type: "details",
        summary: text(data.summary),
        open: data.open === true,
        blocks: parseBlocks(data.blocks, depth + 1),
      };
    case "row":
    case "stack":
      return { type: data.type, blocks: parseBlocks(data.blocks, depth + 1) };
    case "controls":
      return { type: "controls", title, controls: list(data.controls).map(parseControl) };
    default:
      return { type: "text", tone: "note", text: "This part needs a newer jupyter_rnnprof." };
  }
}

function parseBranches(items: unknown, depth: number): Branch[] {
  if (depth > MAX_TREE_DEPTH) throw new Error("a table's rows are nested too deeply");
  return list(items ?? [])
    .map(record)
    .map((data) => ({
      fields: list(data.fields).map(parseCell),
      rows: list(data.rows).map(number),
      branches: parseBranches(data.branches, depth + 1),
      open: data.open === true,
    }));
}

function parseBasis(item: unknown): Basis {
  return oneOf(item, ["counted", "measured", "predicted", "unknown"], "");
}

function parseFigure(item: unknown): Figure {
  const data = record(item);
  return { label: text(data.label), value: text(data.value), basis: parseBasis(data.basis), detail: text(data.detail) };
}

function parseCell(item: unknown): Cell {
  const data = typeof item === "string" ? { text: item } : record(item);
  return {
    text: text(data.text),
    key: typeof data.key === "number" ? data.key : null,
    help: text(data.help),
    bars: list(data.bars ?? [])
      .map(record)
      .map((bar) => ({
        share: Math.min(Math.max(number(bar.share ?? 0), 0), 1),
        role: /^var\(--rnnprof-([a-z]+)\)$/.exec(text(bar.color))?.[1] ?? "unknown",
      })),
  };
}
