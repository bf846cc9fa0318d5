/** Opens a saved profile from the file browser. The file holds records, so the server builds its view. */

import { ABCWidgetFactory, DocumentWidget, type DocumentRegistry } from "@jupyterlab/docregistry";
import type { ServerConnection } from "@jupyterlab/services";
import { BoxLayout, Widget } from "@lumino/widgets";
import { reason } from "../viewer/checks";
import { mount, showProblem, type Mounted } from "../viewer/viewer";
import { loadPlotly } from "./renderer";
import { request } from "./server";

const PROFILE_START = /^\s*\{\s*"format"\s*:\s*"rnnprof\.profile"/;

class ProfileFile extends Widget {
  private mounted?: Mounted;
  private loads = 0;

  constructor(
    private readonly context: DocumentRegistry.Context,
    private readonly settings: ServerConnection.ISettings,
  ) {
    super();
    Object.assign(this.node.style, { overflow: "auto", padding: "12px 16px", color: "var(--jp-ui-font-color2)" });
    this.node.textContent = "Reading the profile…";
    void context.ready.then(() => {
      context.fileChanged.connect(() => void this.load(), this);
      return this.load();
    });
  }

  override dispose(): void {
    this.mounted?.dispose();
    super.dispose();
  }

  private async load(): Promise<void> {
    const load = ++this.loads;
    let show: () => Mounted;
    try {
      const stored: unknown = await (await request(this.settings, "document", this.context.localPath)).json();
      show = () => mount(this.node, stored, loadPlotly());
    } catch (error) {
      show = () => showProblem(this.node, reason(error));
    }
    if (this.isDisposed || load !== this.loads) return;
    this.mounted?.dispose();
    this.mounted = show();
  }
}

/** Shows the profile, not its tree, when a file such as `run.json` opens in the JSON viewer and turns out to be one. */
export function recogniseProfiles(
  settings: ServerConnection.ISettings,
): DocumentRegistry.IWidgetExtension<DocumentWidget, DocumentRegistry.IModel> {
  return {
    createNew(widget, context) {
      void context.ready.then(() => {
        if (widget.isDisposed || !PROFILE_START.test(context.model.toString())) return;
        const file = new ProfileFile(context, settings);
        widget.content.hide();
        BoxLayout.setStretch(file, 1);
        (widget.layout as BoxLayout).addWidget(file);
      });
    },
  };
}

export class ProfileFactory extends ABCWidgetFactory<DocumentWidget> {
  constructor(private readonly settings: ServerConnection.ISettings) {
    super({ name: "rnnprof profile", fileTypes: ["rnnprof", "json"], defaultFor: ["rnnprof"], readOnly: true });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
    return new DocumentWidget({ context, content: new ProfileFile(context, this.settings) });
  }
}
