// Health, the headline figures, the charts and who is studying; the other panels have a file each.

import { every, follow, get } from "./api.js";
import { showBigQuery } from "./bigquery.js";
import { Chart } from "./chart.js";
import { showDeadLetters } from "./dead-letters.js";
import { $, h, sentence, show } from "./dom.js";
import { showProjectors } from "./projectors.js";
import { TONES, count, empty, figure, heading, learnerLink, number } from "./widgets.js";

const RATE_SECONDS = 4;
const APART = ["paused", "catching_up"];
const charts = { throughput: new Chart($("throughput")), lag: new Chart($("lag")) };
const byName = new Intl.Collator("en", { numeric: true }).compare;
let readings = [];

export function openOverview(signal) {
  document.title = "Projections";
  const panels = () => Promise.all([showDeadLetters(), showBigQuery()]);
  every(1000, signal, refresh, showUnreachable);
  every(3000, signal, panels);
  addEventListener("changed", panels, { signal });
  showStudying(null);
  follow({ source: "activity" }, signal, ({ update }) => update && showStudying(update));
}

async function refresh() {
  const status = await get("status");
  const projectors = Object.values(status.projectors);
  const rates = chart(status, projectors);
  showHealth(status, projectors);
  showProjectors(projectors, rates.projectors);
  const parked = projectors.length ? projectors.reduce((sum, one) => sum + one.parked, 0) : null;
  const lag = status.lag_seconds;
  show(
    $("figures"),
    figure("Arriving", number(rates.journal), "events/s"),
    figure("Lag", number(lag), "s", lag >= 60 ? "bad" : lag >= 10 ? "warn" : ""),
    figure("Pending", number(status.pending_events), "events"),
    figure("Parked", number(parked), parked === 1 ? "key" : "keys", parked ? "warn" : ""),
    figure("Journal position", number(status.position)),
  );
}

/** Returns the rates, which are means over the last few readings. */
function chart(status, projectors) {
  if (status.position == null) return { projectors: new Map() };
  const time = Date.now() / 1000;
  readings = [...readings.filter((reading) => time - reading.time < RATE_SECONDS), { time, status }];
  const [{ time: since, status: before }] = readings;
  const rate = (now, then = now) => (time > since ? Math.max(now - then, 0) / (time - since) : null);
  const each = (value) => new Map(projectors.map((one) => [one.name, value(one)]));
  const rates = each((one) => rate(one.events_applied, before.projectors[one.name]?.events_applied));
  if (time > since) charts.throughput.add(time, rates);
  charts.lag.add(time, each((one) => (APART.includes(one.state) ? 0 : one.lag_seconds)));
  return { journal: rate(status.position, before.position), projectors: rates };
}

function showVerdict(tone, title, lines) {
  $("health").className = `card wide ${tone}`;
  show($("verdict").firstElementChild, title);
  show($("reasons"), lines);
}

function showHealth(status, projectors) {
  const notes = status.reasons.length || status.notes.length ? status.notes : ["Everything is connected and up to date."];
  const lines = [status.reasons.map((text) => h("li", {}, sentence(text))), notes.map((text) => h("li.muted", {}, sentence(text)))];
  showVerdict(TONES[status.status], status.status[0].toUpperCase() + status.status.slice(1), lines);
  $("overview").classList.remove("stale");
  const link = (name, up) =>
    connection(name, ...(up == null ? ["muted", "not configured"] : up ? ["good", "connected"] : ["bad", "not connected"]));
  const known = projectors.filter((one) => one.served != null);
  const served = known.filter((one) => one.served).length;
  show(
    $("connections"),
    link("PostgreSQL", status.database_connected),
    link("Redis", status.redis_connected),
    link("Pub/Sub", status.subscription_connected),
    known.length
      ? connection("Workers", served === known.length ? "good" : "bad", `${served} of ${count(known.length, "projector")}`)
      : connection("Workers", "muted", "unknown"),
  );
}

const connection = (name, tone, text) => h(`li.${tone}`, {}, h("b", {}, name), h("i.dot", {}), text);

function showUnreachable(error) {
  showVerdict("bad", "No answer", h("li", {}, `The figures below are old: ${error.message}. Trying again.`));
  show($("connections"));
  $("overview").classList.add("stale");
}

function showStudying(activity) {
  const learners = (activity?.learners ?? []).map((one) => one.user_id).sort(byName);
  const more = (activity?.studying_now ?? 0) - learners.length;
  const people = learners.map((id) => h("li", { "data-key": id }, learnerLink(id)));
  show(
    $("studying"),
    heading("Studying now", activity && h("span", {}, count(activity.studying_now, "learner"))),
    learners.length
      ? h("ul.people", {}, people, more > 0 && h("li.muted", {}, `and ${number(more)} more`))
      : empty(activity ? "Nobody in the last five minutes." : "Listening…"),
  );
}
