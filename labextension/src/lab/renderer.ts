/** Draws a profile's output from its saved data. The viewer goes live by itself if the panel's kernel answers. */

import type { IRenderMime } from "@jupyterlab/rendermime-interfaces";
import { Widget } from "@lumino/widgets";
import type { Plotly } from "../viewer/chart";
import { awaitLink } from "../viewer/link";
import { mount, type Mounted } from "../viewer/viewer";

export const MIME_TYPE = "application/vnd.rnnprof+json";
const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";

export async function loadPlotly(): Promise<Plotly> {
  return (await import("plotly.js-cartesian-dist-min")).default;
}

export class ProfileRenderer extends Widget implements IRenderMime.IRenderer {
  private mounted?: Mounted;
  private shown = "";
  private showing = new AbortController();

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const stored = model.data[MIME_TYPE];
    const json = JSON.stringify(stored);
    if (json !== this.shown) {
      this.clear();
      this.shown = json;
      this.mounted = mount(this.node, stored, loadPlotly());
      this.saveWithoutWidget(model);
    }
    return Promise.resolve();
  }

  override dispose(): void {
    this.clear();
    super.dispose();
  }

  private clear(): void {
    this.showing.abort();
    this.showing = new AbortController();
    this.mounted?.dispose();
  }

  /**
   * Without this extension, a saved widget hides the summary behind "model not found". It is taken out only while its
   * kernel is there, so that merely opening a notebook never changes it.
   */
  private saveWithoutWidget(model: IRenderMime.IMimeModel): void {
    const { [WIDGET_VIEW]: view, ...data } = model.data;
    const panel = (view as { model_id?: unknown } | null | undefined)?.model_id;
    if (typeof panel !== "string") return;
    const { signal } = this.showing;
    awaitLink(
      panel,
      // Deferred, because the output area may still be inserting this output.
      (link) => setTimeout(() => link.isOpen() && !signal.aborted && model.setData({ data })),
      signal,
    );
  }
}
