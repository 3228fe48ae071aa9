import { chart } from "./chart.js";
import { showDecisions } from "./decisions.js";
import { bar, byId, clock, el, get, number, percent, row, seconds, setText } from "./dom.js";
import { showEndpoints } from "./endpoints.js";

const REFRESH_MS = 2000;
const TRAFFIC = [["requests", "requests", "c0"], ["errors", "errors", "bad"]];
const FIRST_TOKEN = [["median", "median", "c0"], ["p95", "95th percentile", "c1"]];
let timer = null;
let turn = 0;
let lastSeen = null;

function showQueues({ enabled, saturation, bands }) {
  const rows = bands.map((b) => row([b.priority, b.requests, b.flows, number(b.bytes / 1e6)]));
  const idle = enabled ? "No request is waiting." : "Flow control is off, so nothing waits here.";
  byId("queues").replaceChildren(
    el("div.head", el("h2", "Queues")),
    el("p", el("span.big", percent(saturation)), el("span.muted", " pool saturation")),
    bar({ share: saturation, colour: saturation >= 1 ? "bad" : "c2" }),
    rows.length
      ? el("table", row(["Priority", "Waiting", "Flows", "MB"], "th"), ...rows)
      : el("p.empty", idle),
  );
}

function showConfig(config) {
  setText("config", config.yaml);
  setText("config-note", `loaded ${new Date(config.loaded_at * 1000).toLocaleString()}`);
}

function showAlerts({ config, notices }) {
  const alerts = [
    ...notices.map((text) => el("p.bad", text)),
    config.reload_failed &&
      el("p.bad", "The config file did not load, so the old config is in use. The log says why."),
    config.restart_needed && el("p.warn", "The config has a change that needs a restart."),
  ];
  byId("alerts").replaceChildren(...alerts.filter(Boolean));
}

function show(state, match) {
  const { history } = state;
  const rate = (n) => (n === null ? "–" : `${number(n)}/s`);
  setText("pool", `pool ${state.pool}`);
  byId("traffic").replaceChildren(...chart("Traffic", history, TRAFFIC, rate));
  byId("first-token").replaceChildren(...chart("First token", history, FIRST_TOKEN, seconds));
  showQueues(state.queues);
  showEndpoints(state);
  showDecisions(state, match);
  showConfig(state.config);
  showAlerts(state);
}

function showLink(error) {
  const since = lastSeen ? ` This is how it stood at ${clock(lastSeen)}.` : "";
  setText("link", error ? `The picker is unreachable (${error.message}).${since}` : "Live");
  byId("link").className = `badge ${error ? "bad" : "good"}`;
  document.body.classList.toggle("offline", Boolean(error));
}

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const mine = ++turn;
  const match = byId("decision-filter").value.trim();
  const answer = await get(`state?${new URLSearchParams({ match })}`).catch((error) => ({ error }));
  if (mine !== turn) return;
  timer = setTimeout(refresh, REFRESH_MS);
  showLink(answer.error);
  if (answer.error) return;
  lastSeen = Date.now();
  show(answer, match);
}

byId("decision-filter").oninput = refresh;
document.addEventListener("visibilitychange", refresh);
refresh();
