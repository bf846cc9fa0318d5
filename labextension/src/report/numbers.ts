/** Keeps each number on one line. A browser would break inside `1e-05`, or anywhere in a list that has no spaces. */

import { element } from "../viewer/dom";

// Only these are at risk, which spares a long log an element for each of its numbers.
const BREAKABLE = /(\S{30,}|[-+]?\d[\d.]*[eE][-+]\d+)/;
const NUMBER = /([-+]?\d[\d.]{0,24}(?:[eE][-+]?\d+)?)/;

export function keepNumbersWhole(root: HTMLElement): void {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const texts: Text[] = [];
  while (walker.nextNode()) texts.push(walker.currentNode as Text);
  for (const text of texts) {
    if (!BREAKABLE.test(text.data) || text.parentElement?.closest("script, style, svg, math")) continue;
    const parts = document.createDocumentFragment();
    // What a pattern finds stands at the odd places of a split.
    for (const [at, run] of text.data.split(BREAKABLE).entries()) {
      for (const [place, part] of (at % 2 ? run.split(NUMBER) : [run]).entries()) {
        parts.append(place % 2 ? element("span", "rp-whole", part) : part);
      }
    }
    text.replaceWith(parts);
  }
}
