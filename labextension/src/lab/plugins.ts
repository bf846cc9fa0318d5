/** What the extension adds to JupyterLab and Jupyter Notebook. */

import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, showErrorMessage, WidgetTracker } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { DocumentWidget } from "@jupyterlab/docregistry";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { reason } from "../viewer/checks";
import { ProfileFactory, recogniseProfiles } from "./opener";
import { MIME_TYPE, ProfileRenderer } from "./renderer";
import { request } from "./server";

const EXPORT = "rnnprof:export-report";
// Lower ranks win, and the widget renderer has -10.
const RANK = -20;

const renderer: JupyterFrontEndPlugin<void> = {
  id: "jupyter_rnnprof:renderer",
  description: "Draws profiles in notebooks and consoles, with or without a kernel.",
  autoStart: true,
  requires: [IRenderMimeRegistry],
  activate(_app, registry: IRenderMimeRegistry) {
    // Safe for untrusted notebooks: the viewer checks its data, and never treats any of it as markup or code.
    registry.addFactory({ safe: true, mimeTypes: [MIME_TYPE], createRenderer: () => new ProfileRenderer() }, RANK);
  },
};

const opener: JupyterFrontEndPlugin<void> = {
  id: "jupyter_rnnprof:opener",
  description: "Opens saved profiles.",
  autoStart: true,
  optional: [ILayoutRestorer],
  activate(app, restorer: ILayoutRestorer | null) {
    const factory = new ProfileFactory(app.serviceManager.serverSettings);
    const tracker = new WidgetTracker<DocumentWidget>({ namespace: "rnnprof" });
    const icon = app.docRegistry.getFileType("json")?.icon;
    app.docRegistry.addFileType({
      name: "rnnprof",
      displayName: "rnnprof profile",
      extensions: [".rnnprof.json"],
      mimeTypes: ["application/json"],
      icon,
    });
    app.docRegistry.addWidgetFactory(factory);
    app.docRegistry.addWidgetExtension("JSON", recogniseProfiles(app.serviceManager.serverSettings));
    factory.widgetCreated.connect((_, widget) => {
      widget.title.icon = icon;
      widget.context.pathChanged.connect(() => void tracker.save(widget));
      void tracker.add(widget);
    });
    void restorer?.restore(tracker, {
      command: "docmanager:open",
      args: (widget) => ({ path: widget.context.path, factory: factory.name }),
      name: (widget) => widget.context.path,
    });
  },
};

const exporter: JupyterFrontEndPlugin<void> = {
  id: "jupyter_rnnprof:export",
  description: "Exports the current notebook as a report.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate(app, notebooks: INotebookTracker, palette: ICommandPalette | null) {
    app.commands.addCommand(EXPORT, {
      label: "Export rnnprof report",
      caption: "Save this notebook, and download it as one page that works offline",
      isEnabled: () => notebooks.currentWidget !== null && notebooks.currentWidget === app.shell.currentWidget,
      execute: () => notebooks.currentWidget && download(app, notebooks.currentWidget),
    });
    palette?.addItem({ command: EXPORT, category: "Notebook Operations" });
  },
};

async function download(app: JupyterFrontEnd, { context }: NotebookPanel): Promise<void> {
  try {
    if (context.model.dirty && !context.model.readOnly) await context.save();
    const response = await request(app.serviceManager.serverSettings, "report", context.localPath);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await response.blob());
    link.download = `${PathExt.basename(context.localPath, ".ipynb")}.html`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  } catch (error) {
    await showErrorMessage("The report was not exported", reason(error));
  }
}

export default [renderer, opener, exporter];
