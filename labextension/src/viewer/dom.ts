/** Building elements. Strings always become text nodes, which is why users' text stays text. */

import type { Basis } from "./model";

export type Child = Node | string | false | undefined;

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  if (className) node.className = className;
  fill(node, ...children);
  return node;
}

export function fill(node: Element, ...children: Child[]): void {
  node.replaceChildren(...children.filter((child): child is Node | string => Boolean(child)));
}

export function attributes<T extends Element>(node: T, values: Record<string, string>): T {
  for (const [name, value] of Object.entries(values)) {
    if (value) node.setAttribute(name, value);
    else node.removeAttribute(name);
  }
  return node;
}

/** Leaves unchanged text alone, so that screen readers do not announce it again. */
export function write(node: Element, text: string): void {
  if (node.textContent !== text) node.textContent = text;
}

export function uniqueId(): string {
  return `rp-${Math.random().toString(36).slice(2)}`;
}

export function basisTag(basis: Basis): Child {
  return basis && element("span", `rp-basis rp-basis-${basis}`, basis);
}
