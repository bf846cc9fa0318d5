/**
 * The anywidget. It is small, because notebooks store it with every panel. It opens the line to the kernel, and only
 * where the labextension does not draw the panel does it load the viewer, which the kernel sends.
 *
 * An output in a frame of its own, as on Colab, may miss what the kernel pushed. It then asks for the viewer and the
 * document, and shows the static summary until they come. Under Colab's widget manager a message can arrive twice, so
 * handling one again must change nothing.
 */

import { offerLink, type Message } from "../viewer/link";
import type { Mounted } from "../viewer/viewer";
import { isConnected, keepListening, saveWithoutWidget, type WidgetModel } from "./internals";

interface Model {
  get(name: "_panel" | "_summary"): string;
  on(event: "msg:custom", listener: (message: Message, buffers: BufferSource[]) => void): void;
  send(message: Message): void;
  widget_manager?: { get_model(id: string): Promise<WidgetModel> };
}

type ViewerModule = typeof import("./viewer");

const page = globalThis as { rnnprofViewer?: { source: Blob; loaded?: Promise<ViewerModule> } };
const ASK_AFTER_MS = 300;

async function importViewer(source: Blob): Promise<ViewerModule> {
  const url = URL.createObjectURL(source);
  try {
    return (await import(url)) as ViewerModule;
  } finally {
    URL.revokeObjectURL(url);
  }
}

export default function widget() {
  const listeners = new Set<(message: Message) => void>();
  let inner: WidgetModel = {};
  let stored: unknown;

  function send(model: Model, message: Message): boolean {
    try {
      if (isConnected(inner)) model.send(message);
      return isConnected(inner);
    } catch {
      return false;
    }
  }

  async function initialize({ model }: { model: Model }): Promise<void> {
    model.on("msg:custom", (message, buffers) => {
      if (message.kind === "viewer") page.rnnprofViewer ??= { source: new Blob(buffers, { type: "text/javascript" }) };
      if (message.kind === "document") stored = message.document;
      for (const listener of listeners) listener(message);
    });
    inner = (await model.widget_manager?.get_model(model.get("_panel")).catch(() => undefined)) ?? {};
    keepListening(inner);
    offerLink(model.get("_panel"), {
      isOpen: () => isConnected(inner),
      send: (message) => send(model, message),
      listen(listener, signal) {
        listeners.add(listener);
        signal.addEventListener("abort", () => listeners.delete(listener));
      },
    });
  }

  function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
    // Python escaped the summary, and widget state is code already. It stays if no kernel ever answers.
    el.append(document.createRange().createContextualFragment(model.get("_summary")));
    let mounted: Promise<Mounted> | undefined;
    const showWhenReady = () => {
      const viewer = page.rnnprofViewer;
      if (!viewer || !stored || mounted) return;
      mounted = (viewer.loaded ??= importViewer(viewer.source)).then(({ show }) => show(el, stored));
    };
    listeners.add(showWhenReady);
    showWhenReady();
    // Both are pushed with a new panel. A reloaded page, or an output in a frame of its own, has to ask.
    const asking = setTimeout(() => {
      if (!mounted) send(model, { kind: "fetch", viewer: !page.rnnprofViewer });
      if (isConnected(inner)) void saveWithoutWidget(inner, model.get("_panel"));
    }, ASK_AFTER_MS);
    return () => {
      clearTimeout(asking);
      listeners.delete(showWhenReady);
      void mounted?.then((viewer) => viewer.dispose());
    };
  }

  return { initialize, render };
}
