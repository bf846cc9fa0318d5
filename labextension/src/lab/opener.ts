/**
 * A saved profile as a document of its own. The file holds records, so the server builds its view.
 *
 * The browser never holds the file's content, and so cannot write it back changed or out of date.
 */

import { InputDialog, showErrorMessage } from "@jupyterlab/apputils";
import { ABCWidgetFactory, DocumentWidget, TextModelFactory, type DocumentRegistry } from "@jupyterlab/docregistry";
import type { Contents } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";
import { reason } from "../viewer/checks";
import { element } from "../viewer/dom";
import { mount, showProblem, type Mounted } from "../viewer/viewer";
import { loadPlotly } from "./renderer";
import { request } from "./server";

export const PROFILE = "rnnprof";
const WATCH_MS = 3000;

/** A model with no format, for which JupyterLab fetches only a file's name and times. */
export class ProfileModelFactory extends TextModelFactory {
  override get name(): string {
    return PROFILE;
  }

  override get fileFormat(): Contents.FileFormat {
    return null;
  }
}

export class ProfileFactory extends ABCWidgetFactory<DocumentWidget> {
  constructor(
    private readonly contents: Contents.IManager,
    private readonly openAsText: (path: string) => void,
  ) {
    super({
      name: "rnnprof profile",
      modelName: PROFILE,
      fileTypes: [PROFILE, "json"],
      defaultFor: [PROFILE],
      readOnly: true,
    });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
    // JupyterLab saves any document on request, even an unchanged and read-only one.
    context.save = () => Promise.resolve();
    context.saveAs = () => saveCopy(this.contents, context.path);
    // Or Revert to Checkpoint would put an earlier run in the file's place.
    context.model.readOnly = true;
    return new DocumentWidget({ context, content: new ProfileFile(context, this.contents, this.openAsText) });
  }
}

class ProfileFile extends Widget {
  private mounted?: Mounted;
  private shown = ""; // The file's stamp when it was last read.
  private watching?: number;

  constructor(
    private readonly context: DocumentRegistry.Context,
    private readonly contents: Contents.IManager,
    private readonly openAsText: (path: string) => void,
  ) {
    super();
    Object.assign(this.node.style, { overflow: "auto", padding: "12px 16px", color: "var(--jp-ui-font-color2)" });
    this.node.textContent = "Reading the profile…";
    // The context signals only a change of time, but Reload from Disk is also how to try again after a failure.
    const revert = context.revert.bind(context);
    context.revert = () => revert().then(() => this.load());
    void context.ready.then(() => this.load()).then(() => this.watch());
  }

  override dispose(): void {
    clearTimeout(this.watching);
    this.mounted?.dispose();
    super.dispose();
  }

  /** The server tells of no change on disk, so it is asked while the tab is in view. */
  private watch(): void {
    if (this.isDisposed) return;
    this.watching = window.setTimeout(async () => {
      const stamp = this.isVisible && !document.hidden && (await this.stamp());
      if (stamp && stamp !== this.shown) await this.load();
      this.watch();
    }, WATCH_MS);
  }

  /** Empty if the file or the server has gone, which leaves the panel as it is. */
  private stamp(): Promise<string> {
    return this.contents.get(this.context.path, { content: false }).then(
      (file) => `${file.last_modified} ${file.size}`,
      () => "",
    );
  }

  private async load(): Promise<void> {
    if (this.isDisposed) return;
    const stamp = (this.shown = await this.stamp());
    let show: () => Mounted;
    try {
      const stored: unknown = await (
        await request(this.contents.serverSettings, "document", this.context.localPath)
      ).json();
      show = () => mount(this.node, stored, loadPlotly());
    } catch (error) {
      const asText = element("button", "rp-action", "Open as text");
      asText.onclick = () => this.openAsText(this.context.path);
      show = () => showProblem(this.node, reason(error), asText);
    }
    if (this.isDisposed || stamp !== this.shown) return;
    this.mounted?.dispose();
    this.mounted = show();
  }
}

async function saveCopy(contents: Contents.IManager, path: string): Promise<boolean> {
  const { value: target } = await InputDialog.getText({ title: "Save a copy as", text: path, okLabel: "Save" });
  if (!target || target === path) return false;
  try {
    if (await contents.get(target, { content: false }).catch(() => null)) {
      throw new Error(`${target} exists already. Choose another name.`);
    }
    const file = await contents.get(path, { type: "file", format: "base64", content: true });
    await contents.save(target, { type: "file", format: "base64", content: file.content as string });
    return true;
  } catch (error) {
    await showErrorMessage("The copy was not saved", reason(error));
    return false;
  }
}
