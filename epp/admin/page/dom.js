// Strings become text nodes here, and nothing anywhere is parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** `kind` is a tag and its classes, as in "span.badge.good". */
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

/** A node's key is how a refresh knows it again among its siblings. */
export function keyed(node, key) {
  node.dataset.key = key;
  return node;
}

export function coloured(node, colour) {
  node.style.setProperty("--colour", `var(--${colour})`);
  return node;
}

export const key = (name, colour) => coloured(el("span.key.muted", name), colour);
export const badge = (tone, text) => el(`span.badge.${tone}`, text);
export const row = (cells, tag = "td") => el("tr", ...cells.map((cell) => el(tag, cell)));

/** Each part has a share of the width, a colour, and perhaps a title. */
export function bar(...parts) {
  const pieces = parts.map(({ share, colour, title = "" }) => {
    const piece = coloured(el("span"), colour);
    piece.style.width = `${Math.min(1, Math.max(0, share)) * 100}%`;
    piece.title = title;
    return piece;
  });
  return el("div.bar", ...pieces);
}

export function number(n) {
  if (n === null) return "–";
  return n.toLocaleString("en", { maximumFractionDigits: Math.abs(n) < 10 ? 2 : 0 });
}

export function percent(n) {
  if (n === null) return "–";
  return n > 0 && n < 0.005 ? "<1%" : `${Math.round(n * 100)}%`;
}

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

export function seconds(n) {
  if (n === null) return "–";
  return n < 1 ? `${Math.round(n * 1000)} ms` : `${number(n)} s`;
}

export async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(`it answered ${response.status}`);
  return response.json();
}
