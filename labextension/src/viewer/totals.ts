/** Adds up the rows that a filter leaves, and writes the sums as `support/formatting.py` would. */

import type { Cell, Column } from "./model";

const UNKNOWN = "unknown";
const TIMES: [below: number, seconds: number, name: string][] = [
  [999.5e-6, 1e-6, "µs"],
  [0.9995, 1e-3, "ms"],
  [120, 1, "s"],
  [7200, 60, "min"],
  [172800, 3600, "h"],
];
const FLOPS = ["", "k", "M", "G", "T", "P", "E"].map((prefix) => `${prefix}FLOP`);
const WRITERS = {
  flops: (macs: number) => (macs ? scaled(2 * macs, FLOPS, 1000) : "0"),
  bytes: (bytes: number) => scaled(bytes, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"], 1024),
  share: (share: number) => percent(Math.min(share, 1)),
  seconds,
};

export function plainCell(text: string, key: number | null = null): Cell {
  return { text, key, bars: [], help: "" };
}

/** A cell for each column that adds up, and `others`' for the rest. */
export function totals(rows: Cell[][], columns: Column[], others: Cell[]): Cell[] {
  const keys = (index: number) => rows.map((cells) => cells[index]?.key ?? null);
  return columns.map(({ adds }, index) => {
    if (!adds) return others[index] ?? plainCell("");
    return adds === "weighted" ? weighted(keys(index), keys(index - 1)) : summed(keys(index), WRITERS[adds]);
  });
}

function sum(values: (number | null)[]): number {
  return values.reduce((total: number, value) => total + (value ?? 0), 0);
}

function summed(values: (number | null)[], written: (value: number) => string): Cell {
  const total = sum(values);
  if (!values.includes(null)) return plainCell(written(total), total);
  return total ? plainCell(`≥ ${written(total)}`, total) : plainCell(UNKNOWN);
}

/** Where some shares are unknown, the bounds are for those being none and all. */
function weighted(shares: (number | null)[], weights: (number | null)[]): Cell {
  const whole = sum(weights);
  if (!whole) return plainCell("–");
  const least = sum(shares.map((share, index) => (share ?? 0) * (weights[index] ?? 0))) / whole;
  const open = sum(weights.filter((_, index) => shares[index] === null)) / whole;
  if (!open) return plainCell(percent(least), least);
  const [low, high] = [Math.floor(100 * least + 1e-9), Math.ceil(100 * (least + open) - 1e-9)];
  return open < 1 ? plainCell(`${low}–${high}%`, least) : plainCell(UNKNOWN);
}

function significant(value: number): string {
  const digits = Math.min(Math.max(0, 2 - Number(value.toExponential(2).split("e")[1])), 20) || 0;
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

function scaled(value: number, units: string[], base: number): string {
  let power = 0;
  while (power < units.length - 1 && value / base ** power >= 999.5) power += 1;
  return `${!power && Number.isInteger(value) ? value : significant(value / base ** power)} ${units[power] ?? ""}`;
}

function seconds(value: number): string {
  const [, unit, name] = TIMES.find(([below]) => value < below) ?? [0, 86400, "days"];
  return value ? `${significant(value / unit)} ${name}` : "0 s";
}

function percent(share: number): string {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1 - 1e-9) return ">99.9%";
  return `${(100 * share).toFixed((share > 0 && share < 0.0995) || (share > 0.99 && share <= 0.999) ? 1 : 0)}%`;
}
