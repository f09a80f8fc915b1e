// Dead letters, with retry and discard for one or for all that match.

import { Action } from "../parts/action.js";
import { get, given, post } from "../parts/api.js";
import { chosen, Filters } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { Card, Code, Facts, KeyLink, Pill, Text, Title } from "../parts/widgets.js";
import { count, pairs, time } from "../parts/words.js";

const FIELDS = { user_id: "User", projector: "Projector or reaction", error: "Error contains" };
const STATES = {
  state: ["State", { "": "dead", retrying: "still retrying", resolved: "resolved", discarded: "discarded" }],
};
const KINDS = {
  fold: [
    "Events that a projector failed on",
    "The projector will do without it for good, through every rebuild. The key's later events go on.",
  ],
  message: ["Messages that were refused", "It will never be sent."],
  row: [
    "Rows that a derived table failed on",
    "The row will have no derived rows for as long as the function fails on it.",
  ],
  conflict: ["Conflicts on an event_id", "The first event with that id stands, and this one is dropped."],
};
const OPEN = ["dead", "retrying"];

const facts = (one) => ({
  Event: `${one.event_type} ${one.event_id}`,
  "User or key": one.ordering_key,
  Projector: one.projector ?? "none: it is a conflict",
  Error: one.error,
});

/** A discard can succeed and leave the key parked behind its next event. */
function outcome(verb, { items }) {
  const [open, closed] = [
    items.filter((one) => OPEN.includes(one.was)),
    items.filter((one) => !OPEN.includes(one.was)),
  ];
  const overtaken = open.filter((one) => (verb === "retry" ? one.outcome === "closed" : /is resolved/.test(one.error)));
  const rest = open.filter((one) => !overtaken.includes(one));
  const [failed, worked] = [rest.filter((one) => one.error), rest.filter((one) => !one.error)];
  const parts = [
    worked.length && `${count(worked.length, "dead letter")} ${verb === "retry" ? "resolved" : "discarded"}`,
    failed.length &&
      `${failed.length} ${verb === "retry" ? "failed again" : "left their key still failing"}: ${failed[0].error}`,
    overtaken.length && `${overtaken.length} had just been closed by someone else`,
    closed.length && `${closed.length} had already been ${closed[0].was}`,
  ];
  if (!items.length) return notDone("Nothing was done: no dead letter matches any more.");
  return (worked.length === items.length ? done : notDone)(`${parts.filter(Boolean).join("; ")}.`);
}

const act = async (verb, choice) => outcome(verb, await post(`dead-letters/${verb}`, choice));

async function discard(one) {
  const body = html`<${Facts} of=${facts(one)} /><p>${KINDS[one.kind][1]}</p>`;
  if (await ask(`Discard dead letter ${one.id}?`, body, "Discard")) return act("discard", { ids: [one.id] });
}

async function retryAll(query) {
  const { items } = await get("dead-letters", { ...query, limit: 1000 });
  return items.length ? act("retry", { ids: items.map((one) => one.id) }) : outcome("retry", { items });
}

/** Only those that are counted in the question are discarded, not any that come meanwhile. */
async function discardAll(query) {
  const { items, total } = await get("dead-letters", { ...query, limit: 1000 });
  if (!total) return outcome("discard", { items });
  const first = total > items.length ? `the first ${items.length} of ` : "";
  const body = html`<p class="text">They match ${pairs(given(query))}. The first is:</p><${Facts} of=${facts(items[0])} /><p>${KINDS[query.kind][1]}</p>`;
  if (await ask(`Discard ${first}${count(total, "dead letter")}?`, body, "Discard"))
    return act("discard", { ids: items.map((one) => one.id) });
}

async function show(id) {
  const one = await get(`dead-letters/${id}`);
  const body = html`
    <${Facts} of=${{ ...facts(one), State: one.state }} />
    <${Code} title="Content">${one.data}<//>${one.traceback && html`<${Code} title="Traceback">${one.traceback}<//>`}
  `;
  await ask(`Dead letter ${id}`, body);
}

const COLUMNS = {
  Key: (one) => html`<${KeyLink} of=${one.ordering_key} />`,
  Projector: (one) => one.projector ?? html`<${Pill} tone="muted">conflict<//>`,
  Error: (one) => html`
    <${Text}>${one.error.slice(0, 200)}${one.error.length > 200 && "…"}<//>
    <small class="text">${one.event_type} · ${count(one.attempts, "attempt")} · ${time(one.last_failed_at)}</small>
  `,
  Actions: (one) => {
    const [about, open] = [`dead letter ${one.id}`, OPEN.includes(one.state)];
    return html`
      <div class="actions">
        <${Action} label="Show" about=${about} run=${() => show(one.id)} />
        ${open && one.projector && html`<${Action} label="Retry" about=${about} run=${() => act("retry", { ids: [one.id] })} />`}
        ${open && html`<${Action} label="Discard" about=${about} run=${() => discard(one)} />`}
      </div>
    `;
  },
};

const all = (total) => (total > 1000 ? "the first 1,000" : `all ${total}`);

function OfKind({ kind }) {
  const { state, ...filters } = chosen({ ...FIELDS, ...STATES });
  const [query, [title]] = [{ ...filters, kind, state }, KINDS[kind]];
  const actions = ({ total }) =>
    OPEN.includes(state ?? "dead") &&
    html`
      ${kind !== "conflict" && html`<${Action} label="Retry ${all(total)}" about=${title.toLowerCase()} run=${() => retryAll(query)} />`}
      <${Action} label="Discard ${all(total)}" about=${title.toLowerCase()} run=${() => discardAll(query)} />
    `;
  return html`
    <${Card} title=${title}>
      <${PagedList} path="dead-letters" query=${{ ...query, order: "newest" }} name="${kind}_page" noun=${title.toLowerCase()}
        columns=${COLUMNS} identity=${(one) => one.id} actions=${actions} empty=${Object.keys(filters).length ? "None match." : "None."} />
    <//>
  `;
}

export const DeadLetters = () => html`
  <${Title} about="Work that failed for good, the newest first. A user is parked behind their failed event until you retry or discard it.">Dead letters<//>
  <div class="card wide"><${Filters} fields=${{ ...FIELDS, ...STATES }} /></div>
  ${Object.keys(KINDS).map((kind) => html`<${OfKind} kind=${kind} />`)}
`;
