// Health, the headline figures and the charts.

import { get, probe } from "../parts/api.js";
import { useScope } from "../parts/grant.js";
import { useLoad } from "../parts/load.js";
import { link } from "../parts/place.js";
import { Plot } from "../parts/plot.js";
import { html } from "../parts/preact.js";
import { Card, Figure, Sentence, TONES } from "../parts/widgets.js";
import { count, number } from "../parts/words.js";
import { syncProblems } from "./bigquery.js";
import { OPEN } from "./dead-letters.js";
import { Studying } from "./learners.js";
import { DerivedTables, endedBadly, outcomeOf, Projectors } from "./projectors.js";

const [RATE_SECONDS, KEPT_SECONDS, GAP_SECONDS] = [4, 120, 6];
const STATES_WITHOUT_LAG = ["paused", "catching_up"];
const LISTS = { "dead-letters": "dead letter", rejected: "rejected message", gaps: "gap", notices: "notice" };

/** The status, and the readings of the last two minutes. Each reading has rates over the last `RATE_SECONDS`. */
async function read({ readings = [] } = {}) {
  const [status, time] = [await probe("status", 3.5), performance.now() / 1000];
  const kept = readings.filter((one) => time - one.time < KEPT_SECONDS);
  const before = kept.find((one) => time - one.time < RATE_SECONDS && one.status.position !== null);
  const rate = (of) => {
    const change = before && status.position !== null ? of(status) - of(before.status) : Number.NaN;
    return Number.isNaN(change) ? null : Math.max(change, 0) / (time - before.time);
  };
  const rates = Object.keys(status.projectors).map((name) => [
    name,
    rate((one) => one.projectors[name]?.events_applied),
  ]);
  const reading = { time, status, arriving: rate((one) => one.position), rates: Object.fromEntries(rates) };
  const gap =
    time - kept.at(-1)?.time > GAP_SECONDS
      ? [{ time: time - 1, status: { position: null, projectors: {} }, rates: {} }]
      : [];
  return { ...reading, readings: [...kept, ...gap, reading] };
}

/** Things that an operator should see, although they do not affect the health verdict. */
async function readOpenItems() {
  const totals = Object.keys(LISTS).map(async (path) => [
    path,
    (await get(path, { limit: 1, state: path === "dead-letters" ? OPEN : null })).total,
  ]);
  const [rebuilds, sync, ...found] = await Promise.all([
    get("rebuilds", { latest: true }),
    get("bq-sync/status"),
    ...totals,
  ]);
  return { rebuilds: rebuilds.items, sync, totals: Object.fromEntries(found) };
}

function openItemLines({ data, error }) {
  if (error) return [`Rejected messages, gaps, notices and rebuilds cannot be read: ${error.message}`];
  const listed = Object.entries(data.totals).filter(([, total]) => total);
  return [
    ...listed.map(([path, total]) => html`<a href=${link(path)}>${count(total, LISTS[path])}</a>`),
    ...data.rebuilds.filter(endedBadly).map((one) => `The last rebuild of ${one.projector} ${outcomeOf(one)}`),
    ...syncProblems(data.sync).map((text) => html`<a href=${link("bigquery")}>BigQuery: ${text}</a>`),
  ];
}

const note = (text) => html`<span class="muted"><${Sentence}>${text}<//></span>`;

function verdict(health, openItems) {
  if (health.error) return ["bad", health.error.status ? "Unknown" : "Cut off", [health.error.message]];
  const status = health.data?.status;
  if (!status || (status.status === "healthy" && !(openItems.data || openItems.error)))
    return ["muted", "Connecting", []];
  const more = openItems.data || openItems.error ? openItemLines(openItems) : [];
  const lines = [...status.reasons, ...more, ...status.notes.map(note)];
  if (status.status === "healthy" && more.length) return ["warn", "Running, with things to look at", lines];
  const title = status.status[0].toUpperCase() + status.status.slice(1);
  return [TONES[status.status], title, lines.length ? lines : ["Everything is connected and up to date."]];
}

function Health({ health, openItems }) {
  const [tone, title, lines] = verdict(health, openItems);
  const status = health.error ? {} : (health.data?.status ?? {});
  const links = {
    PostgreSQL: status.database_connected,
    Redis: status.redis_connected,
    "Pub/Sub": status.subscription_connected,
  };
  const connection = ([name, up]) =>
    typeof up === "boolean" &&
    html`<li class=${up ? "good" : "bad"}><b>${name}</b><i class="dot" />${up ? "connected" : "away"}</li>`;
  return html`
    <section id="health" class="card wide ${tone}" aria-label="Health">
      <div id="verdict">
        <h1 tabindex="-1" aria-live="polite">${title}</h1>
        <ul id="reasons">${lines.map((line) => html`<li>${typeof line === "string" ? html`<${Sentence}>${line}<//>` : line}</li>`)}</ul>
      </div>
      <ul id="connections" aria-label="Connections">
        ${Object.entries(links).map(connection)}
        ${/^https?:/.test(status.flower_url) && html`<li><a href=${status.flower_url} rel="noreferrer"><b>Flower</b>workers and tasks</a></li>`}
      </ul>
    </section>
  `;
}

function Figures({ status, arriving, totals }) {
  const lag = status.lag_seconds;
  const listed = (path) => html`
    <${Figure} label=${path[0].toUpperCase() + path.slice(1).replace("-", " ")} href=${link(path)} tone=${totals?.[path] ? "warn" : ""}>${number(totals?.[path])}<//>
  `;
  return html`
    <dl class="figures wide">
      <${Figure} label="Arriving" unit="events/s">${number(arriving)}<//>
      <${Figure} label="Lag" unit="s" tone=${lag >= 60 ? "bad" : lag >= 10 ? "warn" : ""}>${number(lag)}<//>
      <${Figure} label="Pending" unit="events">${number(status.pending_events)}<//>
      <${Figure} label="Journal position">${number(status.position)}<//>
      ${Object.keys(LISTS).map(listed)}
    </dl>
  `;
}

function Chart({ title, about, health, of }) {
  const { readings, time, status } = health.data;
  const lines = Object.keys(status.projectors).map((name) => [name, readings.map((one) => of(one, name) ?? null)]);
  const tick = (x) =>
    Math.round(x) ? `${Math.round(-x)} s ${health.error ? "earlier" : "ago"}` : health.error ? "last" : "now";
  return html`
    <${Card} title=${title} about=${health.error ? "stale" : about} span="half">
      <${Plot} label=${title} xs=${readings.map((one) => one.time - time)} lines=${Object.fromEntries(lines)}
        tick=${tick} key=${!health.error} />
    <//>
  `;
}

const lagOf = ({ status: { projectors } }, name) =>
  STATES_WITHOUT_LAG.includes(projectors[name]?.state) ? 0 : projectors[name]?.lag_seconds;

export function Overview() {
  const [health, openItems] = [useLoad([], read, 1), useLoad([], readOpenItems)];
  const known = openItems.error ? undefined : openItems.data;
  const panels =
    health.data &&
    html`
    <div class=${health.error ? "page wide stale" : "page wide"}>
      <${Figures} ...${health.data} totals=${known?.totals} />
      <${Chart} title="Throughput" about="events applied per second" health=${health} of=${(one, name) => one.rates[name]} />
      <${Chart} title="Lag" about="seconds the oldest event has waited" health=${health} of=${lagOf} />
      <${Projectors} ...${health.data} rebuilds=${known?.rebuilds ?? []} />
      <${DerivedTables} ...${health.data} rebuilds=${known?.rebuilds ?? []} />
    </div>
  `;
  return html`<${Health} health=${health} openItems=${openItems} />${panels}${useScope("read") && html`<${Studying} />`}`;
}
