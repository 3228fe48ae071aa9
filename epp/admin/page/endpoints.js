// The table of endpoints. Until the reader sorts it, those in trouble come first.
import { badge, bar, byId, el, keyed, number, percent, row, seconds } from "./dom.js";
import { refill } from "./refill.js";

const { compare } = new Intl.Collator("en", { numeric: true });
const MANY_ERRORS = 0.05;
let state = null;
let order = { field: "trouble", sign: -1 };

const roughly = (s) => (s < 120 ? `${Math.round(s)} s` : `${number(Math.round(s / 60))} min`);

function condition(e) {
  const failures = e.errors + e.passed_over;
  const tries = e.ended + e.passed_over;
  const is = (trouble, tone, words, cause = "") => ({ failures, tries, trouble, tone, words, cause });
  const lasting = `${e.state} for ${roughly(e.state_age_s)}`;
  if (e.state === "failing" || e.state === "unreachable") return is(6, "bad", lasting, e.cause);
  if (failures && failures >= MANY_ERRORS * tries) {
    const cause = `${percent(failures / tries)} of its requests failed in the last minute`;
    return is(5, "warn", `${e.state}, with errors`, cause);
  }
  if (e.state !== "ready") return is(4, "warn", lasting, e.cause);
  if (e.metrics_age_s === null) return is(3, "warn", "no metrics");
  if (e.stale) return is(2, "warn", "stale", `its metrics are ${seconds(e.metrics_age_s)} old`);
  if (e.missing.length) return is(1, "warn", "lacks metrics", e.missing.join(", "));
  return is(0, "good", "ready");
}

function meter(share, colour) {
  return share === null ? "–" : el("div.meter", bar({ share, colour }), percent(share));
}

const withNote = (first, note) => el("div", first, el("div.muted", note));
const errors = (n, e) => el(n ? "span.bad" : "span", n ? `${number(n)} of ${number(e.tries)}` : "0");

const COLUMNS = [
  ["name", "Endpoint", (name, e) => withNote(name, name === e.address ? "" : e.address)],
  ["trouble", "State", (_, e) => withNote(badge(e.tone, e.words), e.cause)],
  ["model", "Model", (model) => model || "–"],
  ["failures", "Errors", errors],
  ["picks", "Share of picks", (n) => meter(n / (state.overall.picks || 1), "c0")],
  ["in_flight", "In flight", number],
  ["running", "Running", number],
  ["waiting", "Waiting", number],
  ["kv_usage", "KV use", (n) => meter(n, n >= 0.9 ? "bad" : "c2")],
  ["expected_hits", "Hits expected", percent],
  ["reported_hits", "Hits reported", percent],
  ["metrics_age_s", "Metrics age", seconds],
];
const TEXTS = ["name", "model"];

function inOrder(a, b) {
  const { field, sign } = order;
  const text = TEXTS.includes(field);
  const difference = text ? compare(a[field], b[field]) : (a[field] ?? -1) - (b[field] ?? -1);
  return sign * difference || compare(a.name, b.name);
}

function line(e) {
  const cells = row(COLUMNS.map(([field, , format]) => format(e[field], e)));
  for (const cell of [...cells.children].slice(0, 3)) cell.className = "words";
  return keyed(cells, `${e.name} ${e.address}`);
}

export function showEndpoints(latest = state) {
  state = latest;
  if (!state) return;
  const wanted = byId("endpoint-filter").value.trim().toLowerCase();
  const model = (e) => e.base_model ?? e.models?.[0] ?? "";
  const all = state.endpoints.map((e) => ({ ...e, model: model(e), ...condition(e) }));
  const text = (e) => [e.name, e.address, e.model, e.words, e.cause].join(" ").toLowerCase();
  const shown = all.filter((e) => text(e).includes(wanted)).sort(inOrder);
  refill("endpoint-rows", ...shown.map(line));
  COLUMNS.forEach(([field], i) => {
    const direction = order.sign > 0 ? "ascending" : "descending";
    byId("endpoints").tHead.rows[0].cells[i].ariaSort = field === order.field ? direction : null;
  });
  const notes = [
    `${all.filter((e) => e.state === "ready").length} of ${all.length} ready`,
    wanted && `${shown.length} shown`,
    "errors, picks and hits are of the last minute",
  ];
  refill("endpoint-note", all.length ? notes.filter(Boolean).join(" · ") : "The pool is empty.");
}

for (const [field, title] of COLUMNS) {
  const button = el("button", title);
  button.onclick = () => {
    const first = TEXTS.includes(field) ? 1 : -1;
    order = { field, sign: order.field === field ? -order.sign : first };
    showEndpoints();
  };
  byId("endpoints").tHead.rows[0].append(el("th", button));
}
byId("endpoint-filter").oninput = () => showEndpoints();
