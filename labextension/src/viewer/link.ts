/** The line to a panel's kernel. The widget opens it, and whichever viewer shows that panel picks it up. */

export type Message = Record<string, unknown>;

export interface Link {
  isOpen(): boolean;
  /** Whether the message could be sent. */
  send(message: Message): boolean;
  listen(listener: (message: Message) => void, signal: AbortSignal): void;
}

const OPENED = "rnnprof:link";

// The widget and the labextension are separate bundles, so they meet on the page's global object.
const page = globalThis as { rnnprofLinks?: Map<string, Link> };
const links = (page.rnnprofLinks ??= new Map<string, Link>());

export function offerLink(panel: string, link: Link): void {
  links.set(panel, link);
  dispatchEvent(new Event(OPENED));
}

/** Calls `use` with the panel's link as soon as there is one, and again if it is replaced. */
export function awaitLink(panel: string, use: (link: Link) => void, signal: AbortSignal): void {
  let known: Link | undefined;
  const look = () => {
    const link = links.get(panel);
    if (link && link !== known) use((known = link));
  };
  addEventListener(OPENED, look, { signal });
  look();
}
