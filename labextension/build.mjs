// Bundles the viewer for each of its hosts. hatch_build.py runs this whenever the sources have changed.
import { execFileSync } from "node:child_process";
import { copyFileSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const STATIC = "../jupyter_rnnprof/views/static";
const PLOTLY = "plotly.js-cartesian-dist-min";
const common = { bundle: true, minify: true, target: ["es2022", "chrome111", "firefox115", "safari16.4"] };

// The viewer adds its own style element, so a style sheet is imported as text.
const cssAsText = {
  name: "css-as-text",
  setup(bundler) {
    bundler.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { outputFiles } = await build({ ...common, entryPoints: [path], write: false });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

function script(entry, outfile, options) {
  return build({ ...common, entryPoints: [`src/${entry}`], outfile, plugins: [cssAsText], ...options });
}

function notice(name) {
  return { js: `/*! Includes ${name}:\n${readFileSync(`node_modules/${name}/LICENSE`, "utf8")}*/` };
}

for (const folder of [STATIC, "lib", "dist"]) rmSync(folder, { recursive: true, force: true });
const banner = notice("fflate");
await Promise.all([
  script("widget/loader.ts", `${STATIC}/loader.js`, { format: "esm" }),
  script("widget/viewer.ts", `${STATIC}/viewer.js`, { format: "esm", banner }),
  script("report/main.ts", `${STATIC}/report.js`, { banner }),
  script("report/maths.ts", `${STATIC}/maths.js`, { banner: notice("temml") }),
  script("lab/plugins.ts", "lib/plugins.js", {
    format: "esm",
    external: ["@jupyterlab/*", "@lumino/*", PLOTLY],
    banner,
  }),
  build({ ...common, entryPoints: ["src/report/report.css"], outfile: `${STATIC}/report.css` }),
  build({
    ...common,
    entryPoints: ["node_modules/temml/dist/Temml-Local.css"],
    outfile: `${STATIC}/maths.css`,
    loader: { ".woff2": "dataurl" },
  }),
]);
copyFileSync(`node_modules/${PLOTLY}/plotly-cartesian.min.js`, `${STATIC}/plotly.js`);

const builder = "node_modules/@jupyter/builder/lib/build-labextension.js";
const core = "node_modules/@jupyterlab/core-meta/core.package.json";
execFileSync(process.execPath, [builder, "--core-package-file", core, "."], { stdio: "inherit" });
const install = { packageManager: "python", packageName: "jupyter_rnnprof" };
writeFileSync("dist/jupyter_rnnprof/install.json", JSON.stringify(install));
