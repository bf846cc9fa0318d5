/** The viewer with plotly, as the kernel sends it to pages that lack the labextension. */

import plotly from "plotly.js-cartesian-dist-min";
import { mount, type Mounted } from "../viewer/viewer";

export function show(host: HTMLElement, stored: unknown): Mounted {
  return mount(host, stored, Promise.resolve(plotly));
}
