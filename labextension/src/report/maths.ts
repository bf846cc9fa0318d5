/** Turns a report's TeX into MathML, which browsers draw without fonts or scripts from the network. */

import temml from "temml";

// Shared, so that a \newcommand in one cell serves the later ones, as it does in the notebook.
const macros = {};

for (const node of document.querySelectorAll<HTMLElement>(".rp-maths")) {
  const tex = node.textContent;
  try {
    const options = { displayMode: node.classList.contains("rp-display"), throwOnError: true, macros };
    temml.render(tex.replace(/\\(?:re)?newcommand\s*\{?(\\[a-zA-Z]+)\}?(?=\s*\{)/g, "\\gdef$1"), node, options);
  } catch {
    node.textContent = tex;
  }
}
