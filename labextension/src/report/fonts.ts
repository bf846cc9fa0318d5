/** A PDF has only the fonts of the machine that prints it, and servers often have none for Chinese, Hindi or emoji. */

import { element } from "../viewer/dom";
import { listFailure, omit } from "./failures";

const WHY = "this machine has no font for them. Install one, such as Noto, or write .html";
const IN_NO_FONT = "\u{10FFFD}";
const SIZE = 24;

/** Puts a line in each cell that has a character which is drawn as an empty box. */
export function noteMissingFonts(): void {
  const canvas = Object.assign(element("canvas"), { width: SIZE, height: SIZE });
  const pen = canvas.getContext("2d", { willReadFrequently: true });
  if (!pen) return;
  pen.font = "16px sans-serif";
  const shapes = new Map<string, string>();
  const shape = (letter: string) => {
    if (!shapes.has(letter)) {
      pen.clearRect(0, 0, SIZE, SIZE);
      pen.fillText(letter, 2, 18);
      shapes.set(letter, pen.getImageData(0, 0, SIZE, SIZE).data.join());
    }
    return shapes.get(letter);
  };
  const lacks = (node: HTMLElement) =>
    node.innerText.match(/(?!\p{ASCII})[\p{L}\p{N}\p{S}]/gu)?.some((each) => shape(each) === shape(IN_NO_FONT));

  const cells = [...document.querySelectorAll<HTMLElement>("[data-rnnprof-cell]")].filter(lacks);
  for (const cell of cells) cell.append(omit(cell, "The shape of some characters", WHY));
  if (!cells.length && lacks(document.body))
    listFailure(document.body, `The shape of some characters is not included: ${WHY}.`);
}
