// The list of recent decisions. It is one stop for the Tab key, and the arrow keys move in it.
import { openDetail, outcomeBadge, unknownIfRunning } from "./detail.js";
import { byId, clock, el, keyed } from "./dom.js";
import { refill } from "./refill.js";

const list = byId("decisions");
const identity = (d) => `${d.number} ${d.id}`; // numbers start again with the picker
let listed = [];
let listedFor = null;
let openKey = null;

/** Without `decisions`, the picker is unreachable. */
export function showDecisions(decisions, match) {
  // Rows must not move from under the pointer. A finger leaves its hover behind.
  const pointedAt = matchMedia("(hover)").matches && list.querySelector("button:hover");
  const held = decisions && match === listedFor && pointedAt;
  refill("decision-note", held && "held while you choose");
  if (held) {
    const latest = new Map(decisions.map((d) => [identity(d), d]));
    listed = listed.map((d) => latest.get(identity(d)) ?? d);
  } else {
    listed = decisions ?? listed.map(unknownIfRunning);
    listedFor = match;
  }
  draw();
}

function draw() {
  const none = el("p.empty", listedFor ? "No decision that is kept matches." : "No requests yet.");
  refill("decisions", ...(listed.length ? listed.map(line) : [none]));
  markRows();
}

function markRows() {
  const rows = [...list.querySelectorAll("button")];
  const isOpen = (row) => row.dataset.key === openKey;
  const stop = rows.find((row) => row === document.activeElement) ?? rows.find(isOpen) ?? rows[0];
  for (const row of rows) {
    row.tabIndex = row === stop ? 0 : -1;
    row.ariaCurrent = String(isOpen(row));
  }
}

function line(d) {
  const button = el(
    "button.decision",
    el("span.time.muted", clock(d.time)),
    el("span.id", d.id),
    outcomeBadge(d),
    el("span.server", [...d.passed_over, d.server ?? "–"].join(" → ")),
    el("span.who.muted", [d.model, d.tenant].filter(Boolean).join(" · ")),
  );
  button.title = d.summary;
  button.dataset.number = d.number;
  return keyed(button, identity(d));
}

list.onclick = ({ target }) => {
  const row = target.closest("button");
  if (!row) return;
  openKey = row.dataset.key;
  markRows();
  // A row that has the focus stays on the page after it has left `listed`.
  const stayed = { number: row.dataset.number, id: row.querySelector(".id").textContent };
  openDetail(listed.find((d) => identity(d) === openKey) ?? stayed);
};

list.onkeydown = (event) => {
  const step = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  if (!step) return;
  event.preventDefault();
  event.target[step]?.focus();
  markRows();
};
