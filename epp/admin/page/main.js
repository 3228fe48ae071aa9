import { showDecisions } from "./decisions.js";
import { showDetail } from "./detail.js";
import { byId, clock, el, get } from "./dom.js";
import { showEndpoints } from "./endpoints.js";
import { showHealth } from "./health.js";
import { refill } from "./refill.js";
import { showShadow } from "./shadow.js";

const REFRESH_MS = 2000;
let timer = null;
let turn = 0;
let lastSeen = null;

function showConfig({ yaml, source, loaded_at: loadedAt }) {
  // The split leaves the marked lines at the odd places.
  const parts = yaml.split(/(.*# awaits a restart\n)/);
  refill("config", ...parts.map((part, place) => (place % 2 ? el("mark", part) : part)));
  refill("config-note", `from ${source}, loaded ${new Date(loadedAt * 1000).toLocaleString()}`);
}

function verdict({ error, banners, overall, endpoints }) {
  const since = lastSeen ? ` This is how it stood at ${clock(lastSeen)}.` : "";
  if (error) return ["bad", `The picker is unreachable (${error.message}).${since}`];
  if (banners.some(({ tone }) => tone === "bad")) return ["bad", "Failing"];
  if (banners.length) return ["warn", "Needs attention"];
  if (overall.ended) return ["good", "Healthy"];
  // Until a request ends, a long answer looks the same as a server that hangs.
  return ["muted", endpoints.some((e) => e.in_flight) ? "Busy" : "Idle"];
}

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const mine = ++turn;
  const match = byId("decision-filter").value.trim();
  const state = await get(`state?${new URLSearchParams({ match })}`).catch((error) => ({ error }));
  if (mine !== turn) return;
  timer = setTimeout(refresh, REFRESH_MS);
  const [tone, words] = verdict(state);
  byId("link").className = `badge ${tone}`;
  refill("link", words);
  document.body.classList.toggle("offline", Boolean(state.error));
  showDecisions(state.decisions, match);
  showDetail();
  if (state.error) return;
  lastSeen = Date.now();
  refill("pool", `pool ${state.pool}`);
  showShadow(state.shadow);
  showHealth(state);
  showEndpoints(state);
  showConfig(state.config);
}

byId("decision-filter").oninput = refresh;
document.addEventListener("visibilitychange", refresh);
refresh();
