/** What the extension adds to JupyterLab and Jupyter Notebook: the output renderer, the opener and the export. */

import { ILabShell, ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, Notification, showErrorMessage, WidgetTracker } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { reason } from "../viewer/checks";
import { handOverProfiles } from "./handover";
import { PROFILE, ProfileFactory, ProfileModelFactory } from "./opener";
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

const profiles = new WidgetTracker<DocumentWidget>({ namespace: "rnnprof" });

const opener: JupyterFrontEndPlugin<void> = {
  id: "jupyter_rnnprof:opener",
  description: "Opens saved profiles.",
  autoStart: true,
  optional: [ILayoutRestorer, ILabShell],
  activate(app, restorer: ILayoutRestorer | null, labShell: ILabShell | null) {
    const open = (path: string, factory: string) => void app.commands.execute("docmanager:open", { path, factory });
    const factory = new ProfileFactory(app.serviceManager.contents, (path) => open(path, "Editor"));
    const reopen = (path: string): void => {
      if (labShell) return open(path, factory.name);
      // Notebook ties a page's title and its Rename to the first document there, so the page is loaded anew.
      location.replace(`${location.pathname}?${new URLSearchParams({ factory: factory.name })}`);
    };
    const icon = app.docRegistry.getFileType("json")?.icon;
    app.docRegistry.addFileType({
      name: PROFILE,
      displayName: "rnnprof profile",
      extensions: [".rnnprof.json"],
      mimeTypes: ["application/json"],
      icon,
    });
    app.docRegistry.addModelFactory(new ProfileModelFactory());
    app.docRegistry.addWidgetFactory(factory);
    app.docRegistry.addWidgetExtension("JSON", handOverProfiles(reopen));
    factory.widgetCreated.connect((_, widget) => {
      widget.title.icon = icon;
      widget.context.pathChanged.connect(() => void profiles.save(widget));
      void profiles.add(widget);
    });
    void restorer?.restore(profiles, {
      command: "docmanager:open",
      args: (widget) => ({ path: widget.context.path, factory: factory.name }),
      name: (widget) => widget.context.path,
    });
  },
};

const exporter: JupyterFrontEndPlugin<void> = {
  id: "jupyter_rnnprof:export",
  description: "Exports the current notebook or saved profile as a report.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate(app, notebooks: INotebookTracker, palette: ICommandPalette | null) {
    const current = () =>
      [notebooks.currentWidget, profiles.currentWidget].find((widget) => widget === app.shell.currentWidget)?.context;
    app.commands.addCommand(EXPORT, {
      label: "Export rnnprof report",
      caption: "Download this notebook or profile as one page that works offline",
      isEnabled: () => current() !== undefined,
      execute: () => {
        const context = current();
        return context && download(app, context);
      },
    });
    palette?.addItem({ command: EXPORT, category: "Notebook Operations" });
  },
};

async function download(app: JupyterFrontEnd, context: DocumentRegistry.Context): Promise<void> {
  try {
    if (context.model.dirty && !context.model.readOnly) await context.save();
    const response = await request(app.serviceManager.serverSettings, "report", context.localPath);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await response.blob());
    link.download = `${PathExt.basename(context.localPath).replace(/\.(ipynb|json)$/i, "")}.html`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
    const missing = response.headers.get("Rnnprof-Missing");
    if (missing) {
      const { first, more } = JSON.parse(missing) as { first: string; more: number };
      // JupyterLab cuts a notification at 140 letters.
      const lead = more ? "The report's head lists what it lacks. " : "";
      Notification.warning(lead + first, { autoClose: 15_000 });
    }
  } catch (error) {
    await showErrorMessage("The report was not exported", reason(error));
  }
}

export default [renderer, opener, exporter];
