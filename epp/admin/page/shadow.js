// A shadow's findings. The section shows only on a shadow's page.

import { bar, byId, el, key, number, percent } from "./dom.js";
import { refill } from "./refill.js";

const COLOURS = Object.entries({ same: "c2", tied: "c0", different: "c1", refused: "bad" });
const figure = (big, text) => el("p", el("span.big", big), el("span.muted", ` ${text}`));

function picks(results) {
  const total = Object.values(results).reduce((sum, n) => sum + n);
  if (!total) return [el("p.empty", "No request has been compared yet.")];
  const differing = (results.different + results.refused) / total;
  return [
    figure(percent(differing), `of ${number(total)} requests would have gone differently`),
    bar(...COLOURS.map(([name, colour]) => ({ share: results[name] / total, colour }))),
    el("p", ...COLOURS.map(([name, colour]) => key(`${number(results[name])} ${name}`, colour))),
  ];
}

function tokens({ prompt_tokens: prompt, cached_at_real_pick: real, cached_at_own_pick: own }) {
  if (!prompt) return [];
  const shares = `${percent(own / prompt)} of ${number(prompt)}, against ${percent(real / prompt)}`;
  const text = `prompt tokens expected in cache at its own picks: ${shares} at the real ones`;
  return [figure(`${number(Math.abs(own - real))} ${own < real ? "fewer" : "more"}`, text)];
}

export function showShadow(shadow) {
  byId("shadow").hidden = !shadow;
  if (!shadow) return;
  refill(
    "shadow",
    el("div.head", el("h2", "Shadow"), el("span.muted", "since it started")),
    el("p", "This picker routes nothing. The traffic below is the real picker's."),
    ...picks(shadow.results),
    ...tokens(shadow),
    el("p.muted", "This is one step's view, not a measured gain: the real picks filled the caches."),
    ...shadow.skipped.map((s) => el("p.warn", `${number(s.requests)} not compared: ${s.cause}.`)),
  );
}
