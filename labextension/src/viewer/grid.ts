/** The positions of the controls that were stored for use without a kernel (`views/document/grid.py`). */

import { at, list, record, text, unpack, value } from "./checks";
import { isShown, type Control, type Value, type Values, type View } from "./model";
import { parseBlocks, parseControl } from "./parse";

// Parts are shared by reference, so a small file could otherwise describe an enormous view.
const MAX_VIEW_ITEMS = 2_000_000;

interface Position {
  values: Values;
  blocks: unknown[];
  controls: unknown[];
}

export class Grid {
  private readonly shapes: unknown[];
  private readonly leaves: unknown[];
  private readonly parts: unknown[];
  private readonly positions: Position[];

  constructor(
    packed: string,
    private readonly controls: Control[],
  ) {
    const data = packed ? record(unpack(packed)) : { names: [], shapes: [], leaves: [], parts: [], positions: [] };
    const names = list(data.names).map(text);
    this.shapes = list(data.shapes);
    this.leaves = list(data.leaves);
    this.parts = list(data.parts);
    this.positions = list(data.positions)
      .map(list)
      .map(([values, blocks, controls]) => ({
        values: new Map(names.map((name, index) => [name, value(at(this.leaves, list(values)[index]))])),
        blocks: list(blocks),
        controls: list(controls),
      }));
  }

  /** The values that a control has in any stored position. */
  valuesOf(name: string): Set<Value> {
    return new Set(this.positions.map((position) => position.values.get(name) ?? null));
  }

  /** The view for exactly these values. */
  exact(wanted: Values): View | undefined {
    const found = this.positions.find(({ values }) => [...values].every(([name, is]) => wanted.get(name) === is));
    return found && this.view(found);
  }

  /** The view that has the wanted value for `moved`, and changes the other controls least. */
  nearest(wanted: Values, moved: string): View | undefined {
    let best: Position | undefined;
    let least = Infinity;
    for (const position of this.positions) {
      if (position.values.get(moved) !== wanted.get(moved)) continue;
      const distance = this.distance(wanted, position.values);
      if (distance < least) [best, least] = [position, distance];
    }
    return best && this.view(best);
  }

  private distance(wanted: Values, stored: Values): number {
    let total = 0;
    for (const control of this.controls) {
      const [one, other] = [wanted.get(control.name), stored.get(control.name)];
      if (one === other) continue;
      if (!isShown(control, stored)) total += 0.001;
      // A nudged slider surprises less than a changed choice.
      else if (typeof one === "number" && typeof other === "number") {
        total += 1 + Math.abs(one - other) / (Math.abs(one) + Math.abs(other));
      } else total += 2.5;
    }
    return total;
  }

  private view(position: Position): View {
    let items = 0;
    const build = (index: unknown): unknown => {
      const part = list(at(this.parts, index));
      let next = 1;
      const fill = (shape: unknown): unknown => {
        if (++items > MAX_VIEW_ITEMS) throw new Error("a stored position is too large");
        if (Array.isArray(shape)) return shape.map(fill);
        if (shape !== 0) return Object.fromEntries(Object.entries(record(shape)).map(([key, is]) => [key, fill(is)]));
        const leaf = at(this.leaves, part[next++]);
        items += JSON.stringify(leaf).length / 4;
        return leaf;
      };
      return fill(at(this.shapes, part[0]));
    };
    return {
      values: position.values,
      blocks: parseBlocks(position.blocks.map(build)),
      controls: position.controls.map(build).map(parseControl),
    };
  }
}
