// Each projector with its rebuilds, and what can be done to it.

import { get, post } from "./api.js";
import { series } from "./chart.js";
import { $, h, show } from "./dom.js";
import { TONES, actions, button, confirmed, count, dialog, duration, empty, heading, number, pill, table, toast } from "./widgets.js";

const HEADINGS = ["Projector", "State", "#Events/s", "#Pending", "#Lag", "#Parked", "(Actions)"];

export function showProjectors(projectors, rates) {
  const rows = projectors.map((one, index) => [row(one, index, rates.get(one.name)), one.rebuilds.map(rebuildRow)]);
  show(
    $("projectors"),
    heading("Projectors", actions(button("Verify", "all projectors", verify))),
    projectors.length ? table(HEADINGS, rows) : empty("Unknown while the database cannot be read."),
  );
}

function row(one, index, rate) {
  const { name } = one;
  const [label, verb, done] = one.state.startsWith("paused") ? ["Resume", "resume", "running"] : ["Pause", "pause", "paused"];
  const toggle = button(label, name, () => post(`projectors/${name}/${verb}`).then(() => `${name} is ${done}`));
  const about = one.kind === "inline" ? "inline" : count(one.lanes, "lane");
  const cells = [number(rate), (one.pending_exact ? "" : "~") + number(one.pending_events), duration(one.lag_seconds)];
  return h(
    "tr", { "data-key": name },
    h(`th.${series(index)}`, { scope: "row" }, h("i.dot", {}), name, " ", h("small", {}, `v${one.version} · ${about}`)),
    h("td", {}, state(one)),
    cells.map((text) => h("td.number", {}, text)),
    h(`td.number.${one.parked ? "warn" : ""}`, {}, number(one.parked)),
    h("td", {}, actions(one.keeps_rows && button("Rebuild", name, () => rebuild(name)), toggle)),
  );
}

function state(one) {
  if (one.state === "running" && one.served === false) return pill("bad", "no worker");
  const deliberate = { paused: "muted", catching_up: "accent" }[one.state];
  return pill(deliberate ?? TONES[one.status], one.state.replaceAll("_", " "));
}

function rebuildRow({ id, projector, chunks, chunks_done, keys, seconds_left }) {
  const cancel = () => post("rebuilds/cancel", { projectors: [projector] }).then(() => `The rebuild of ${projector} is cancelled`);
  const left = seconds_left == null ? "" : `, about ${duration(seconds_left)} left`;
  return h("tr", { "data-key": `rebuild ${id}` }, h("td", { colspan: HEADINGS.length }, h(
    "div.detail", {},
    "Rebuilding",
    h("progress", { max: chunks || 1, value: chunks_done, "aria-label": `Rebuild of ${projector}` }),
    chunks ? `${chunks_done} of ${count(chunks, "chunk")}, ${count(keys, "key")}${left}` : "waiting for a worker to plan it",
    button("Cancel", `the rebuild of ${projector}`, cancel),
  )));
}

async function rebuild(name) {
  const consequence = "Every key is refolded from the journal. Readers keep their rows, and new events keep flowing.";
  if (!(await confirmed(`Rebuild ${name}?`, consequence, "Rebuild"))) return;
  await post("rebuilds", { projectors: [name] });
  return `The rebuild of ${name} has started`;
}

async function verify() {
  toast("Comparing the tables with the journal…");
  let outcome = await post("verify?timeout=10");
  while (!outcome.finished) outcome = await get(`verify/${outcome.id}`, { timeout: 10 });
  const { keys, differing, differences } = outcome.report;
  const verdict = `${count(differing, "difference")} in ${count(keys, "key")}`;
  if (differing) dialog(verdict, [h("pre", { tabindex: 0 }, differences.map((one) => JSON.stringify(one)).join("\n"))]);
  return verdict;
}
