/** Requests to this package's server extension (`jupyter/server.py`). */

import { PathExt, URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

const ABSENT =
  "the jupyter_rnnprof server extension is not running. Install the package where Jupyter runs, and restart Jupyter.";

/** The server's answer about a file, or an error that names the file, the cause and the way out. */
export async function request(
  settings: ServerConnection.ISettings,
  what: "document" | "report",
  path: string,
): Promise<Response> {
  const failure = (cause: string) => new Error(`${PathExt.basename(path)} cannot be read: ${cause}`);
  const url = URLExt.join(settings.baseUrl, "rnnprof", what, URLExt.encodeParts(path));
  const response = await ServerConnection.makeRequest(url, {}, settings).catch(() => {
    throw failure("the Jupyter server does not answer. Try again once it runs.");
  });
  if (response.ok) return response;
  const { message } = (await response.json().catch(() => ({}))) as { message?: string };
  if (response.status === 400 && message) throw new Error(message);
  if (response.status === 404 && !message) throw failure(ABSENT);
  throw failure(`the server answered "${message || response.statusText}". Its log may say more.`);
}
