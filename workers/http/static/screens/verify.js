// Comparing the tables with the journal, and repairing them. The run's id is in the URL, so its report survives a reload.

import { Action } from "../parts/action.js";
import { get, post, withoutEmpty } from "../parts/api.js";
import { editedFields, filterValues } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { place } from "../parts/place.js";
import { html, useRef } from "../parts/preact.js";
import { Card, Empty, KeyLink, Text, Title } from "../parts/widgets.js";
import { count, duration, number, pairs, value } from "../parts/words.js";

const FIELDS = { projector: "Only this projector, rollup or derived table", user_id: "Only this user" };
const KINDS = { missing: "the row is missing", extra: "no event explains this row" };
const SILENT_SECONDS = 10;

/** What the run in the URL covers, or null if the URL was truncated. */
const scope = () => pairs(filterValues(FIELDS)) || (place().query.all ? "all tables" : null);

async function start(asked, repair, { ask, change }) {
  const body = html`<p class="text">It covers ${scope()}. The rows and records that differ are replaced by what the journal gives. Readers keep working.</p>`;
  if (repair && !(await ask("Repair the rows?", body, "Repair"))) return;
  const { id } = await post("verify", { ...asked, repair }, { timeout: 0 });
  change({ projector: null, user_id: null, ...asked, all: pairs(asked) ? null : 1, run: id, page: null });
}

function difference({ kind, error, columns }) {
  const column = ([name, { stored, expected }]) =>
    html`<p class="text">${name} is ${value(stored)}, should be ${value(expected)}</p>`;
  const notes = [KINDS[kind], error].filter(Boolean).map((note) => html`<${Text}>${note}<//>`);
  return [...Object.entries(columns ?? {}).map(column), ...notes];
}

const COLUMNS = {
  Key: (one) => html`<${KeyLink} of=${one.ordering_key} />`,
  Row: (one) =>
    html`<b class="name">${one.table ?? one.projector}</b><small><${Text}>${pairs(one.key ?? {})}<//></small>`,
  Difference: difference,
};

function Running({ state, done, total, silent_seconds }) {
  if (state === "unknown")
    return html`<${Empty}>This run is not known. It is over a day old, or Redis has lost it. Verify again.<//>`;
  const silence =
    state === "queued"
      ? "No worker of the queue maintenance has taken it"
      : "It has not moved, and its worker may have died,";
  return html`
    <div class="detail">
      <progress max=${total ?? 1} value=${done} aria-label="Verify" />${total ? `${done} of ${count(total, "part")}` : "waiting for a worker"}
    </div>
    ${silent_seconds >= SILENT_SECONDS && html`<p class="warning">${silence} for ${duration(silent_seconds)}. Verifying again is safe.</p>`}
  `;
}

function Report({ keys, differing, repaired, differences, cut }) {
  const left = differing - repaired;
  const verdict = `${count(differing, "difference")} in ${count(keys, "key")}${repaired ? `, ${number(repaired)} repaired` : ""}.`;
  return html`
    <div class="pager">
      <p class=${left ? "bad" : keys || differing ? "good" : "warn"} role="status">${keys || differing ? verdict : "There was nothing to compare."}</p>
      ${left > 0 && scope() && html`<${Action} label="Repair" about="the rows that differ" run=${(page) => start(filterValues(FIELDS), true, page)} />`}
    </div>
    ${cut && html`<p class="warning">The list is cut: these are the first ${number(differences.length)}. Repair mends all of them.</p>`}
    ${differing > 0 && html`<${PagedList} items=${differences} noun="differences" columns=${COLUMNS} />`}
  `;
}

function Run({ id }) {
  const state = useLoad(id, async (last) => (last?.finished ? last : get(`verify/${encodeURIComponent(id)}`)), 0.5);
  const run = ({ report, progress }) =>
    report ? html`<${Report} ...${report} />` : html`<${Running} ...${progress} />`;
  return html`<${Card} title="Report" about=${scope() ?? "of a run whose scope this address does not give"}><${Loaded} state=${state}>${run}<//><//>`;
}

export function Verify() {
  const [{ query }, form] = [place(), useRef()];
  const field = ([name, label]) =>
    html`<label>${label}<input key=${query.run} name=${name} defaultValue=${query[name] ?? ""} /></label>`;
  const run = (page) => start(withoutEmpty({ ...filterValues(FIELDS), ...editedFields(form.current) }), false, page);
  return html`
    <${Title} about="A worker folds the journal from empty, and compares the result with the tables.">Verify<//>
    <form class="card wide filters" ref=${form}>
      ${Object.entries(FIELDS).map(field)}<${Action} label="Verify" about="the tables" type="submit" run=${run} />
    </form>
    ${query.run && html`<${Run} key=${query.run} id=${query.run} />`}
  `;
}
