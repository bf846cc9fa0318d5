declare module "*.css" {
  const text: string;
  export default text;
}

declare module "plotly.js-cartesian-dist-min" {
  const plotly: import("./viewer/chart").Plotly;
  export default plotly;
}
