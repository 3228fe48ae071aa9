// The top of the page, which answers "is it healthy?"
import { chart } from "./chart.js";
import { bar, el, keyed, number, percent, row, seconds } from "./dom.js";
import { refill } from "./refill.js";

const REQUESTS = ["requests", "requests", "c0"];
const ERRORS = ["errors", "errors", "bad"];
const FIRST_TOKEN = [["median", "median", "c0"], ["p95", "95th percentile", "c1"]];

export function showHealth({ banners, overall, queues, history }) {
  const rate = (n) => `${number(n)}/s`;
  refill("alerts", ...banners.map(({ tone, text }) => el(`p.${tone}`, text)));
  refill("figures", errors(overall), hits(overall), firstToken(overall), queue(queues));
  const traffic = history.some((point) => point.errors) ? [REQUESTS, ERRORS] : [REQUESTS];
  refill("traffic", ...chart("Traffic", history, traffic, rate));
  refill("first-token", ...chart("First token of streams", history, FIRST_TOKEN, seconds));
  showQueues(queues);
}

function figure(title, value, note, tone = "plain") {
  const lines = [el("h2", title), el(`p.big.${tone}`, value), el("p.muted", note)];
  return keyed(el("section", ...lines), title);
}

function errors({ errors, ended }) {
  if (!ended) return figure("Error rate", "–", "no request ended in the last minute");
  const note = `${number(errors)} of ${number(ended)} in the last minute`;
  return figure("Error rate", percent(errors / ended), note, errors ? "bad" : "plain");
}

function hits({ reported_hits: reported, expected_hits: expected }) {
  if (reported !== null) {
    return figure("Cache hit rate", percent(reported), `reported; ${percent(expected)} expected`);
  }
  const note = expected === null ? "none known in the last minute" : "expected; none reported";
  return figure("Cache hit rate", percent(expected), note);
}

function firstToken({ median, p95 }) {
  const note = median === null ? "no stream seen in the last minute" : `median; p95 ${seconds(p95)}`;
  return figure("First token", seconds(median), note);
}

function queue({ bands, at_servers: atServers }) {
  const here = bands.reduce((sum, band) => sum + band.requests, 0);
  const note = `${number(here)} in the picker, ${number(atServers)} at the servers`;
  return figure("Waiting", number(here + atServers), note);
}

function showQueues({ enabled, saturation, bands }) {
  const titles = row(["Priority", "Waiting", "Held", "Flows", "MB"], "th");
  const rows = bands.map((b) => row([b.priority, b.requests, b.held, b.flows, number(b.bytes / 1e6)]));
  const idle = enabled ? "No request is waiting." : "Flow control is off, so nothing waits here.";
  refill(
    "queues",
    el("div.head", el("h2", "Queues"), el("span.muted", `${percent(saturation)} pool saturation`)),
    bar({ share: saturation, colour: saturation >= 1 ? "bad" : "c2" }),
    rows.length ? el("div.scroll", el("table", titles, ...rows)) : el("p.empty", idle),
  );
}
