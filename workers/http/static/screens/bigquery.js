// The queue of rows for BigQuery.

import { Action } from "../parts/action.js";
import { get, post, request } from "../parts/api.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { html } from "../parts/preact.js";
import { Card, Empty, Figure, Id, Pill, Sentence, Table, Text, Title } from "../parts/widgets.js";
import { count, number, time } from "../parts/words.js";

const FLUSH_SECONDS = 4;
const STATES = { pending: "Pending", syncing: "In flight", completed: "Sent", failed: "Failed" };

export function syncProblems({ enabled, queueStats, tableStats, erasures }) {
  const tables = (has) =>
    Object.keys(tableStats)
      .filter((name) => has(tableStats[name]))
      .join(", ");
  const [stuck, partial] = [tables((one) => one.problem), tables((one) => one.needsBackfill)];
  const found = [
    queueStats.failed && `${count(queueStats.failed, "row")} failed`,
    stuck && `nothing can be sent to ${stuck}`,
    partial && `a backfill is needed for ${partial}`,
    erasures.problem && `an erasure waits: ${erasures.problem}`,
  ];
  return enabled ? found.filter(Boolean) : [];
}

const flush = () => post("bq-sync/flush", {}, { timeout: FLUSH_SECONDS });
const retry = (ids) => post("bq-sync/retry", { ids });

async function clear({ ask }) {
  const body = html`<p>The rows that BigQuery found invalid will never be sent.</p>`;
  return (await ask("Clear the invalid rows?", body, "Clear")) && request("DELETE", "bq-sync/failed");
}

async function backfill(table, { ask }) {
  const body = html`<p>Every row that it has now is queued for BigQuery.</p>`;
  return (await ask(`Backfill ${table}?`, body, "Backfill")) && post("bq-sync/backfill", { tables: [table] });
}

const TABLE = {
  Table: ({ name, problem, retryAt }) => html`
    <b class="name">${name}</b>${problem && html`<p class="bad text"><${Sentence}>${problem}<//></p>`}
    ${retryAt && html`<small>next attempt at <time>${time(retryAt)}</time></small>`}
  `,
  "#Pending": (one) => number(one.pending),
  "#Synced": (one) => number(one.synced),
  "#Failed": (one) => number(one.failed),
  Actions: ({ name, needsBackfill }) =>
    needsBackfill &&
    html`
      <div class="actions"><${Pill} tone="warn">needs a backfill<//><${Action} label="Backfill" about=${name} run=${(page) => backfill(name, page)} /></div>
    `,
};

const FAILED = {
  Row: (one) => html`<b>${one.table}</b><small><${Id}>${one.recordId}<//></small>`,
  Error: (one) => html`<${Text}>${one.error}<//> ${one.invalid && html`<${Pill} tone="bad">invalid<//>`}`,
  Actions: ({ id }) => html`<${Action} label="Retry" about="row ${id}" run=${() => retry([id])} />`,
};

function Queue({ enabled, queueStats, tableStats, lastSyncAt, lastError, lastErrorAt, erasures, redactions }) {
  if (!enabled) return html`<div class="card"><${Empty}>${"The sync is off. `BQ_SYNC_ENABLED` turns it on."}<//></div>`;
  const figure = ([state, rows]) =>
    html`<${Figure} label=${STATES[state]} tone=${state === "failed" && rows ? "bad" : ""}>${number(rows)}<//>`;
  const tables = Object.entries(tableStats).map(([name, one]) => ({ name, ...one }));
  const actions = () => html`
    <${Action} label="Retry all" about="failed rows" run=${() => retry(null)} /><${Action} label="Clear" about="invalid rows" run=${clear} />
  `;
  return html`
    <div class="page">
      <dl class="figures wide">${Object.entries(queueStats).map(figure)}</dl>
      ${erasures.problem && html`<p class="warning wide text">An erasure waits: ${erasures.problem}</p>`}
      ${redactions.map((one) => html`<p class="warning wide text"><${Sentence}>${one}<//></p>`)}
      <${Card} title="Tables" about=${lastSyncAt ? `last synced ${time(lastSyncAt)}` : "not synced yet"}
        actions=${html`<${Action} label="Flush" about="the BigQuery queue" run=${flush} />`}>
        ${lastError && html`<p class="muted text">Last error, at ${time(lastErrorAt)}: ${lastError}</p>`}
        <${Table} columns=${TABLE} rows=${tables} identity=${(one) => one.name} />
      <//>
      <${Card} title="Failed rows">
        <${PagedList} path="bq-sync/failed" total=${queueStats.failed} noun="failed rows" columns=${FAILED}
          identity=${(one) => one.id} actions=${actions} empty="None." />
      <//>
    </div>
  `;
}

export function BigQuery() {
  const state = useLoad([], () => get("bq-sync/status"));
  return html`<${Title}>BigQuery<//><div class="wide"><${Loaded} state=${state}>${(status) => html`<${Queue} ...${status} />`}<//></div>`;
}
