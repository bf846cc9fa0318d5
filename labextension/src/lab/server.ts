/** Requests to this package's server extension (`jupyter/server.py`). */

import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

const ABSENT =
  "The jupyter_rnnprof server extension is not running. Install the package where Jupyter runs, and restart.";

/** The server's answer about a file, or an error with its explanation. */
export async function request(
  settings: ServerConnection.ISettings,
  what: "document" | "report",
  path: string,
): Promise<Response> {
  const url = URLExt.join(settings.baseUrl, "rnnprof", what, URLExt.encodeParts(path));
  const response = await ServerConnection.makeRequest(url, {}, settings);
  if (response.ok) return response;
  const { message } = (await response.json().catch(() => ({}))) as { message?: string };
  throw new Error(message ?? (response.status === 404 ? ABSENT : response.statusText));
}
