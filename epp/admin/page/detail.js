// The decision that is open: its timeline, its reason, and the figures behind it.
import { badge, bar, byId, clock, el, get, key, number, percent, row, seconds } from "./dom.js";
import { refill } from "./refill.js";

const TONES = { answered: "good", running: "muted", probe: "muted", abandoned: "warn", unknown: "warn" };
const COLOURS = 6;
const COMPARED = 3; // endpoints in a table of terms
const GONE = "The picker no longer has this decision. It is too old, or the picker has restarted.";
let open = null;

/** For a decision that the picker can no longer be asked about. */
export const unknownIfRunning = (d) => (d.outcome === "running" ? { ...d, outcome: "unknown" } : d);

export function outcomeBadge(d) {
  // A status of 200 says only how the response began.
  const telling = d.outcome === "answered" || d.status >= 400;
  const failure = d.outcome === "failed" && d.ending;
  const words = [failure || d.outcome, telling && d.status].filter(Boolean);
  return badge(TONES[d.outcome] ?? "bad", words.join(" "));
}

/** `brief` is the decision as the list has it. */
export async function openDetail(brief) {
  open = { decision: brief, settled: false };
  byId("detail").replaceChildren();
  await showDetail();
  byId("detail").scrollIntoView({ block: "nearest" });
}

export async function showDetail() {
  const asked = open;
  if (!asked || asked.settled) return;
  const { number, id } = asked.decision;
  const latest = await get(`state/${number}`).catch(() => null);
  if (open !== asked) return;
  const found = latest?.id === id;
  asked.decision = found ? { number, ...latest } : unknownIfRunning(asked.decision);
  asked.settled = found && latest.outcome !== "running";
  const d = asked.decision;
  refill(
    "detail",
    el("div.head", el("h2.id", id), d.outcome ? outcomeBadge(d) : ""),
    el("div", found ? "" : el("p.warn", GONE)),
    ...(d.summary ? [el("p.muted", facts(d)), el("p.summary", d.summary)] : []),
    ...(d.timeline ? workings(d) : []),
  );
}

function facts(d) {
  const all = [
    clock(d.time),
    d.model === d.target_model ? d.model : `${d.model} → ${d.target_model}`,
    d.tenant && `tenant ${d.tenant}`,
    `priority ${d.priority}`,
    d.server && `server ${d.server}`,
  ];
  return all.filter(Boolean).join(" · ");
}

function workings(d) {
  const candidates = new Map(d.candidates.map((c) => [c.address, c]));
  const events = d.timeline.map((e) => el("li", el("span.muted", e.event), seconds(e.after_s)));
  return [
    el("ol.timeline", ...events),
    ...d.excluded.map(({ why, names }) => dropped(`Excluded, ${why}`, names)),
    ...d.profiles.flatMap((p) => profile(p, candidates)),
  ];
}

function dropped(title, names) {
  const list = el("p.muted", names.join(", "));
  const details = el("details.dropped", el("summary", `${title} (${names.length})`), list);
  details.open = names.length > 0 && names.length <= 8;
  return details;
}

function profile(p, candidates) {
  const nameOf = (address) => candidates.get(address).name;
  const isPick = (score) => score.address === p.picked[0];
  const scores = [...p.scores.filter(isPick), ...p.scores.filter((s) => !isPick(s))];
  const legend = p.scorers.map((s, i) =>
    key(`${s.name} ×${s.weight}${s.failed ? " (failed)" : ""}`, `c${i % COLOURS}`),
  );
  const rows = scores.map((score) => {
    const c = candidates.get(score.address);
    const cells = row([
      isPick(score) ? el("span.picked", c.name) : c.name,
      score.total.toFixed(3),
      shares(p.scorers, score),
      number(c.in_flight),
      number(c.waiting),
      percent(c.kv_usage),
      seconds(c.metrics_age_s),
    ]);
    cells.firstChild.className = "words";
    return cells;
  });
  const titles = ["Endpoint", "Score", "", "In flight", "Waiting", "KV", "Age"];
  const best = scores.slice(0, COMPARED);
  return [
    el("div.head", el("h3", `Profile ${p.name}`), el("span", ...legend)),
    ...p.filters.map((f) => dropped(`Dropped by ${f.name}`, f.dropped.map(nameOf))),
    ...(rows.length ? [table("scores", titles, rows)] : []),
    ...Object.keys(best[0]?.terms ?? {}).map((scorer) => terms(scorer, best, nameOf)),
  ];
}

/** A bar with each scorer's part of the highest total there could be. */
function shares(scorers, score) {
  const most = scorers.reduce((sum, s) => sum + Math.max(0, s.weight), 0) || 1;
  const parts = scorers.map((s, i) => {
    const value = s.failed ? 0 : score.values[s.name];
    const title = `${s.name}: ${value.toFixed(3)} × ${s.weight}`;
    return { share: (value * s.weight) / most, colour: `c${i % COLOURS}`, title };
  });
  return bar(...parts);
}

function terms(scorer, scores, nameOf) {
  const columns = scores.map((score) => score.terms[scorer]);
  const names = new Set(columns.flatMap(Object.keys));
  const rows = [...names].map((name) => row([name, ...columns.map((c) => number(c[name] ?? null))]));
  for (const each of rows) each.firstChild.className = "words";
  return table("terms", [scorer, ...scores.map((score) => nameOf(score.address))], rows);
}

function table(kind, titles, rows) {
  return el(`div.scroll.${kind}`, el("table", el("thead", row(titles, "th")), el("tbody", ...rows)));
}
