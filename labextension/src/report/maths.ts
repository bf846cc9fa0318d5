/**
 * Turns a report's TeX into MathML, which browsers draw without fonts or scripts from the network. It is a bundle of
 * its own, for the reports that need it. TeX that fails stays as its source, and `main.ts` adds the reason.
 */

import temml from "temml";
import { reason } from "../viewer/checks";

const DEFINITION = /\\(?:(?:re)?new|provide)command\*?\s*\{?\s*(\\[a-zA-Z]+)\s*\}?\s*(?:\[(\d)\])?(?=\s*\{)/g;
const OPERATOR = /\\DeclareMathOperator(\*?)\s*\{?(\\[a-zA-Z]+)\}?\s*(\{(?:[^{}]|\{[^{}]*\})*\})/g;
const DISPLAYED = /\\tag\b|\\begin\{(?:align|alignat|equation|eqnarray|gather|multline|split|CD)\*?\}/;
// Shared, so that a definition in one cell serves the later ones, as it does in the notebook.
const macros = { "\\require": "\\@firstoftwo{}{#1}" };

/** What MathJax takes and Temml does not. */
function translated(tex: string): string {
  const parameters = (count: string | undefined) => "#1#2#3#4#5#6#7#8#9".slice(0, 2 * Number(count ?? 0));
  const safe = (label: string) => label.replace(/[^A-Za-z0-9]/g, (letter) => `_${letter.charCodeAt(0)}_`);
  return tex
    .replace(DEFINITION, (_, name: string, count?: string) => `\\gdef${name}${parameters(count)}`)
    .replace(OPERATOR, "\\gdef$2{\\operatorname$1$3}")
    .replace(/\\def(?=\s*\\)/g, "\\gdef")
    .replace(/\\(label|ref|eqref)\s*\{([^{}]*)\}/g, (_, name: string, label: string) => `\\${name}{eq-${safe(label)}}`)
    .replace(/\\begin\{eqnarray(\*?)\}(.*?)\\end\{eqnarray\*?\}/gs, (_, star: string, rows: string) => {
      return `\\begin{align${star}}${rows.replace(/&([^&\\]*|\s*\\[a-z]+\s*)&/g, "&$1")}\\end{align${star}}`;
    });
}

for (const node of document.querySelectorAll<HTMLElement>(".rp-maths")) {
  const tex = node.textContent;
  const displayMode = node.classList.contains("rp-display") || DISPLAYED.test(tex);
  try {
    temml.render(translated(tex), node, { displayMode, throwOnError: true, macros });
    node.classList.toggle("rp-display", displayMode);
  } catch (error) {
    node.textContent = tex;
    node.dataset.failure = reason(error)
      .replace(/ at (position|end of input).*/s, "")
      .trim();
  }
}

// Temml's own pass for references gives up at the first one that has no label.
const numbers = new Map<string, string>();
let count = 0;
for (const mark of document.querySelectorAll(".rp-maths :is(.tml-eqn, .tml-tag)")) {
  if (mark.matches(".tml-eqn")) mark.textContent = `(${++count})`;
  const label = mark.closest("mtr")?.id;
  if (label && mark.textContent) numbers.set(`#${label}`, mark.textContent.replace(/^\((.*)\)$/, "$1"));
}
for (const link of document.querySelectorAll(".rp-maths .tml-ref")) {
  const number = numbers.get(link.getAttribute("href") ?? "");
  link.textContent = link.matches(".tml-eqref") ? `(${number ?? "???"})` : (number ?? "???");
  if (!number) link.closest(".rp-maths")?.setAttribute("data-failure", "it refers to no numbered equation");
  if (link.closest("math")) {
    // Inside a formula, HTML is drawn only within this element.
    const text = document.createElementNS("http://www.w3.org/1998/Math/MathML", "mtext");
    link.replaceWith(text);
    text.append(link);
  }
}
