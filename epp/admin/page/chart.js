import { coloured, el, key } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const SHORTEST_SPAN = 30;

function path(d, kind) {
  const node = document.createElementNS(SVG, "path");
  node.setAttribute("d", d);
  node.setAttribute("class", kind);
  return node;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 5, 10].find((step) => step * unit >= value) * unit;
}

/** Each line is a field of the points, a name and a colour. Later lines are drawn on top. */
export function chart(title, points, lines, format) {
  const end = points.at(-1)?.at ?? 0;
  const span = Math.max(SHORTEST_SPAN, end - (points[0]?.at ?? 0));
  const top = roundUp(Math.max(0, ...lines.flatMap(([f]) => points.map((p) => p[f]))) || 1);
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 100 100");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.append(path("M0 0H100M0 50H100M0 100H100", "grid"));
  for (const [field, , colour] of lines) {
    let line = "";
    let dots = "";
    const known = (i) => (points[i]?.[field] ?? null) !== null;
    points.forEach((point, i) => {
      if (!known(i)) return;
      const at = `${100 - ((end - point.at) / span) * 100} ${100 - (point[field] / top) * 100}`;
      line += (known(i - 1) ? "L" : "M") + at;
      if (!known(i - 1) && !known(i + 1)) dots += `M${at}h0`;
    });
    svg.append(coloured(path(line, field), colour), coloured(path(dots, "dots"), colour));
  }
  const legend = el("span", ...lines.map(([, name, colour]) => key(name, colour)));
  return [
    el("div.head", el("h2", title), legend),
    el(
      "div.plot",
      el("div.axis.y", el("span", format(top)), el("span", "0")),
      svg,
      el("div.axis.x", el("span", `${Math.round(span)} s ago`), el("span", "now")),
    ),
  ];
}
