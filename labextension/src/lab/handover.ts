/** JupyterLab chooses a viewer by a file's name alone, so `run.json` goes to the JSON viewer, and is taken from there. */

import type { DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";

const PROFILE_START = /^\s*\{\s*"format"\s*:\s*"rnnprof\.profile"/;

/** Text that is not JSON may be what is left of a profile, and the JSON viewer would only close with an error. */
function mayBeProfile(text: string): boolean {
  try {
    return PROFILE_START.test(text) || (JSON.parse(text) as { format?: unknown } | null)?.format === "rnnprof.profile";
  } catch {
    return true;
  }
}

/** An extension of the JSON viewer. It closes the viewer on such a file, and calls `reopen`. */
export function handOverProfiles(
  reopen: (path: string) => void,
): DocumentRegistry.IWidgetExtension<DocumentWidget, DocumentRegistry.IModel> {
  return {
    createNew(viewer, context) {
      const look = (): void => {
        context.fileChanged.disconnect(look);
        const { model, path } = context;
        if (viewer.isDisposed || model.dirty || !/\.json$/i.test(path) || !mayBeProfile(model.toString())) return;
        // The content goes now, so that it never draws. The tab goes once JupyterLab has finished opening it.
        viewer.content.dispose();
        void context.ready.then(() => {
          viewer.dispose();
          reopen(path);
        });
      };
      // The viewer draws once the context is ready. The content's arrival is signalled just before that.
      if (context.isReady) look();
      else context.fileChanged.connect(look);
    },
  };
}
