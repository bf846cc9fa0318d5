/** Follows the page's light or dark theme. The colours themselves are in `theme.css`. */

const preference = matchMedia("(prefers-color-scheme: dark)");

export function isDark(): boolean {
  const { body, documentElement: root } = document;
  if (root.classList.contains("rp-printing")) return false;
  if (body.dataset.jpThemeLight) return body.dataset.jpThemeLight === "false";
  if (body.dataset.vscodeThemeKind) return !body.dataset.vscodeThemeKind.includes("light");
  if (root.hasAttribute("theme")) return root.getAttribute("theme") === "dark";
  return getComputedStyle(root).colorScheme.includes("dark") && preference.matches;
}

export function watchTheme(changed: () => void, signal: AbortSignal): void {
  const observer = new MutationObserver(changed);
  observer.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
  observer.observe(document.documentElement, { attributeFilter: ["theme"] });
  signal.addEventListener("abort", () => observer.disconnect());
  preference.addEventListener("change", changed, { signal });
}

/** Plotly cannot read CSS variables, so roles such as `real` or `real-faint` are looked up for it. */
export function palette(node: Element): (role: string) => string {
  const style = getComputedStyle(node);
  return (role) => {
    const hex = style.getPropertyValue(`--rnnprof-${role.replace(/-faint$/, "")}`).trim() || "#888888";
    if (!role.endsWith("-faint")) return hex;
    const digits = hex.length === 4 ? hex.replace(/\w/g, "$&$&") : hex;
    const channels = [1, 3, 5].map((start) => parseInt(digits.slice(start, start + 2), 16));
    return `rgba(${channels.join(",")},0.18)`;
  };
}
