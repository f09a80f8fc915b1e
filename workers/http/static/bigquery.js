// The queue of rows for BigQuery.

import { get, post } from "./api.js";
import { $, h, show } from "./dom.js";
import { actions, ago, button, confirmed, count, empty, heading, number, table } from "./widgets.js";

export async function showBigQuery() {
  const status = await get("bq-sync/status").catch((problem) => ({ problem }));
  const off = status.problem?.message ?? "The sync is off. `BQ_SYNC_ENABLED` turns it on.";
  show($("bigquery"), status.enabled ? queue(status) : [heading("BigQuery"), empty(off)]);
}

function queue({ queueStats, tableStats, lastSyncAt, lastError, lastErrorAt }) {
  const flush = () => post("bq-sync/flush").then((done) => `${count(done.flushedCount, "row")} sent`);
  const retry = () => post("bq-sync/retry").then((done) => `${count(done.retriedCount, "row")} pending again`);
  const failed = queueStats.failed > 0;
  const counts = Object.entries(queueStats).map(([state, rows]) =>
    h("div", {}, h("dt", {}, state), h(state === "failed" && failed ? "dd.bad" : "dd", {}, number(rows))));
  const rows = Object.entries(tableStats).map(([name, { pending, synced, problem }]) =>
    h("tr", { "data-key": name },
      h("td.text", {}, name, problem && h("div.bad", {}, problem)),
      [pending, synced].map((value) => h("td.number", {}, number(value)))));
  return [
    heading("BigQuery", h("span", {}, lastSyncAt ? `synced ${ago(lastSyncAt)}` : "not synced yet"), actions(
      button("Flush", "the BigQuery queue", flush),
      failed && [button("Retry", "failed rows", retry), button("Clear", "invalid rows", clear)],
    )),
    h("dl.counts", {}, counts),
    lastError && h(`p.text.${failed ? "bad" : "muted"}`, {}, `Last error, ${ago(lastErrorAt)}: ${lastError}`),
    table(["Table", "#Pending", "#Synced"], rows),
  ];
}

async function clear() {
  if (!(await confirmed("Clear the invalid rows?", "The rows that BigQuery found invalid will never be sent.", "Clear"))) return;
  return `${count((await post("bq-sync/failed", {}, "DELETE")).clearedCount, "row")} cleared`;
}
