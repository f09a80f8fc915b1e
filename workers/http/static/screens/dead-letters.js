// Dead letters, with retry and discard for one or for all that match.

import { Action, localOutcome } from "../parts/action.js";
import { get, post } from "../parts/api.js";
import { FilterSummary, Filters, filterValues, submitSearch } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { Card, Code, EventLink, Facts, Id, KeyLink, Link, Pill, StateMeanings, Text, Title } from "../parts/widgets.js";
import { count, number, time } from "../parts/words.js";

const FIELDS = {
  user_id: "User",
  ordering_key: "Key, such as item:cat",
  projector: "Projector or reaction",
  error: "Error contains",
};
const STATES = {
  state: [
    "State",
    { "": "dead or retrying", dead: "dead", retrying: "retrying", resolved: "resolved", discarded: "discarded" },
  ],
};
const MEANINGS = {
  retrying:
    "It has attempts left, and the workers try again by themselves. Its key is parked meanwhile. Retry tries now.",
  dead: "It has no attempts left. Mend the cause and retry it, or discard it. Voiding or amending the event also frees its key.",
};
const SEARCH = { ...FIELDS, ...STATES };
const MOST_AT_ONCE = 1000;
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
export const OPEN = ["dead", "retrying"];

/** The number of a projector's, a derived table's or a reaction's dead letters, as a link to them. */
export const deadLettersLink = (projector, total) =>
  total ? html`<${Link} to="dead-letters" query=${{ projector }}>${number(total)}<//>` : 0;

const facts = (one) => ({
  Event: html`<${Id}>${one.event_type}<//> <${Id}>${one.event_id}<//>`,
  "User or key": html`<${Id}>${one.ordering_key}<//>`,
  Projector: one.projector ?? "none: it is a conflict",
  Error: html`<${Text}>${one.error}<//>`,
});

const retry = (ids) => post("dead-letters/retry", { ids });

async function discard(one, { ask }) {
  const body = html`<${Facts} of=${facts(one)} /><p>${KINDS[one.kind][1]}</p>`;
  return (
    (await ask(`Discard dead letter ${one.id}?`, body, "Discard")) && post("dead-letters/discard", { ids: [one.id] })
  );
}

const areOpen = ({ state = "dead" }) => OPEN.includes(state);
const queryOf = (kind, { state, ...filters }) => ({ ...filters, kind, state: state ?? OPEN });

/** Acts only on the dead letters that the dialog counted, not on any that arrive while it is open. */
async function actOnAll(label, kind, { ask }) {
  const values = submitSearch(SEARCH);
  const query = { ...queryOf(kind, values), limit: MOST_AT_ONCE };
  const { items, total } = areOpen(values) ? await get("dead-letters", query) : {};
  if (!total) return localOutcome("unchanged", "nothing was done: no open dead letter matches");
  const first = total > items.length ? `the first ${number(items.length)} of ` : "";
  const body = html`
    <${FilterSummary} fields=${SEARCH} values=${values} /><p>The oldest is:</p><${Facts} of=${facts(items[0])} />
    ${label === "Discard" && html`<p>${KINDS[kind][1]}</p>`}
  `;
  const agreed = await ask(`${label} ${first}${count(total, "dead letter")}?`, body, label);
  return agreed && post(`dead-letters/${label.toLowerCase()}`, { ids: items.map((one) => one.id) });
}

async function show(id, { ask }) {
  const one = await get(`dead-letters/${id}`);
  const body = html`
    <${Facts} of=${{ ...facts(one), State: one.state }} />
    <${Code} title="Content">${one.data}<//>${one.traceback && html`<${Code} title="Traceback">${one.traceback}<//>`}
  `;
  await ask(`Dead letter ${id}`, body);
}

const COLUMNS = {
  Key: (one) => html`<${KeyLink} of=${one.ordering_key} />`,
  Projector: (one) => (one.projector ? html`<${Id}>${one.projector}<//>` : "–"),
  State: (one) => html`<${Pill} tone=${{ dead: "bad", retrying: "warn" }[one.state] ?? "muted"}>${one.state}<//>`,
  Error: (one) => html`
    <${Text}>${one.error.slice(0, 200)}${one.error.length > 200 && "…"}<//>
    <small>
      <${Id}>${one.event_type}<//> ${one.position > 0 && html`<${EventLink} id=${one.event_id} position=${one.position} />`}
      ${` · ${count(one.attempts, "attempt")} · `}<time>${time(one.last_failed_at)}</time>
    </small>
  `,
  Actions: (one) => {
    const [about, open] = [`dead letter ${one.id}`, OPEN.includes(one.state)];
    return html`
      <div class="actions">
        <${Action} label="Show" about=${about} run=${(page) => show(one.id, page)} />
        ${open && one.projector && html`<${Action} label="Retry" about=${about} run=${() => retry([one.id])} />`}
        ${open && html`<${Action} label="Discard" about=${about} run=${(page) => discard(one, page)} />`}
      </div>
    `;
  },
};

function OfKind({ kind }) {
  const [values, [title]] = [filterValues(SEARCH), KINDS[kind]];
  const all = (label) =>
    html`<${Action} label="${label} all" about=${title.toLowerCase()} run=${(page) => actOnAll(label, kind, page)} />`;
  const actions = () => areOpen(values) && [kind !== "conflict" && all("Retry"), all("Discard")];
  return html`
    <${Card} title=${title}>
      <${PagedList} path="dead-letters" query=${{ ...queryOf(kind, values), order: "newest" }} name="${kind}_page" noun=${title.toLowerCase()}
        columns=${COLUMNS} identity=${(one) => one.id} actions=${actions} empty=${Object.keys(values).length ? "None match." : "None."} />
    <//>
  `;
}

export const DeadLetters = () => html`
  <${Title} about="Work that failed, the newest first. A user is parked behind their failed event: that projector applies none of their later ones.">Dead letters<//>
  <div class="card wide"><${Filters} fields=${SEARCH} /><${StateMeanings} meanings=${MEANINGS} shown=${OPEN} /></div>
  ${Object.keys(KINDS).map((kind) => html`<${OfKind} kind=${kind} />`)}
`;
