/** Reading JSON that may come from an untrusted notebook. */

import { Unzlib } from "fflate";
import type { Value } from "./model";

const MAX_INFLATED_BYTES = 32 * 2 ** 20;
// Deflate expands at most about 1,000 times, so one chunk cannot overshoot the limit by much.
const CHUNK_BYTES = 4096;

export function record(item: unknown): Record<string, unknown> {
  if (typeof item !== "object" || item === null || Array.isArray(item)) throw new Error("an object is missing");
  return item as Record<string, unknown>;
}

export function list(item: unknown): unknown[] {
  if (!Array.isArray(item)) throw new Error("a list is missing");
  return item;
}

export function text(item: unknown): string {
  if (item === undefined) return "";
  if (typeof item !== "string") throw new Error("text is missing");
  return item;
}

export function number(item: unknown): number {
  if (typeof item !== "number") throw new Error("a number is missing");
  return item;
}

export function value(item: unknown): Value {
  if (item === undefined || item === null) return null;
  return typeof item === "boolean" || typeof item === "string" ? item : number(item);
}

export function oneOf<T extends string>(item: unknown, choices: readonly T[], otherwise: T): T {
  return choices.find((choice) => choice === item) ?? otherwise;
}

export function at<T>(items: T[], index: unknown): T {
  const item = items[number(index)];
  if (item === undefined) throw new Error("a stored part is missing");
  return item;
}

export function reason(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The JSON inside deflated, base64 text. */
export function unpack(packed: string): unknown {
  const decoder = new TextDecoder();
  let json = "";
  let size = 0;
  const inflater = new Unzlib((chunk, last) => {
    size += chunk.length;
    json += decoder.decode(chunk, { stream: !last });
  });
  try {
    const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
    for (let start = 0; start < bytes.length && size <= MAX_INFLATED_BYTES; start += CHUNK_BYTES) {
      inflater.push(bytes.subarray(start, start + CHUNK_BYTES), start + CHUNK_BYTES >= bytes.length);
    }
    // The inflater skips the stream's checksum, and a changed byte could otherwise show as a changed number.
    if (size <= MAX_INFLATED_BYTES && checksum(json) === new DataView(bytes.buffer).getUint32(bytes.length - 4)) {
      return JSON.parse(json);
    }
  } catch {
    // Reported below, in words that mean something to a reader.
  }
  throw new Error(size > MAX_INFLATED_BYTES ? "it unpacks to more than 32 MB" : "its packed data is damaged");
}

/** Adler-32. */
function checksum(json: string): number {
  let low = 1;
  let high = 0;
  for (const byte of new TextEncoder().encode(json)) {
    low = (low + byte) % 65521;
    high = (high + low) % 65521;
  }
  return high * 65536 + low;
}
