// Messages that the journal refused: their list, and one with its bytes.

import { Action, localOutcome } from "../parts/action.js";
import { get, post } from "../parts/api.js";
import { FilterSummary, Filters, filterValues, submitSearch } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { html } from "../parts/preact.js";
import { Card, Code, Facts, Id, KeyLink, LearnerLink, Link, Pill, Sentence, Text, Title } from "../parts/widgets.js";
import { count, pairs, time } from "../parts/words.js";

const STATES = {
  open: ["warn", "open", "Retry helps once the cause has gone. Otherwise have it sent again, corrected."],
  waits: ["muted", "waiting", "The service appends it when the wait is over, so it cannot be dismissed."],
  resent: ["good", "sent correctly", "The journal has since accepted an event with its id and key."],
  dismissed: ["muted", "dismissed", "It counts again if the same message is rejected again."],
};
const FIELDS = {
  user_id: "User",
  ordering_key: "Key, such as item:cat",
  error: "Cause contains",
  kind: ["Kind", { "": "any", invalid: "invalid", refused: "refused by a rule" }],
  state: ["State", { "": "open", resent: "sent correctly", dismissed: "dismissed" }],
};
const EFFECTS = {
  Retry: "Each is offered to the journal again, as it was sent.",
  Dismiss: "They stop counting, and stay under the state “dismissed”. Those that only wait are left as they are.",
};

const stateOf = (one) => STATES[one.waits ? "waits" : one.state];
const act = (verb, choice) => post(`rejected/${verb.toLowerCase()}`, choice);

export const RejectedLink = ({ id }) => html`<${Link} to="rejected" id=${String(id)}><${Id}>${`Message ${id}`}<//><//>`;

async function actOnAll(verb, ask) {
  const { state = "open", ...filters } = submitSearch(FIELDS);
  const { total, items } = state === "open" ? await get("rejected", { ...filters, order: "newest", limit: 1 }) : {};
  if (!total) return localOutcome("unchanged", "no open message matches");
  const body = html`<${FilterSummary} fields=${FIELDS} values=${filters} /><p>${EFFECTS[verb]}</p>`;
  return (
    (await ask(`${verb} ${count(total, "rejected message")}?`, body, verb)) &&
    act(verb, { ...filters, all: true, to_id: items[0].id })
  );
}

function actionsOn({ id, state, waits }) {
  const action = (verb) =>
    html`<${Action} key=${verb} label=${verb} about="rejected message ${id}" run=${() => act(verb, { ids: [id] })} />`;
  return [state !== "resent" && action("Retry"), state === "open" && !waits && action("Dismiss")];
}

function Senders({ user_ids, ordering_key }) {
  if (!user_ids.length) return html`<${KeyLink} of=${ordering_key} />`;
  return user_ids.slice(0, 5).map((id) => html`<p><${LearnerLink} id=${id} /></p>`);
}

const COLUMNS = {
  Message: (one) => html`<${RejectedLink} id=${one.id} /><small><time>${time(one.rejected_at)}</time></small>`,
  From: (one) => html`<${Senders} ...${one} />`,
  Cause: (one) => html`<${Text}>${one.reason}<//>`,
  Actions: (one) => html`<div class="actions">${actionsOn(one)}</div>`,
};

function List() {
  const filters = filterValues(FIELDS);
  const all = (verb) =>
    html`<${Action} label="${verb} all" about="rejected messages" run=${({ ask }) => actOnAll(verb, ask)} />`;
  return html`
    <${Title} about="They are not in the journal. Retry helps once the cause has gone. One that is sent again, corrected, stops counting.">Rejected messages<//>
    <div class="card wide">
      <${Filters} fields=${FIELDS} />
      <${PagedList} path="rejected" query=${{ ...filters, order: "newest" }} noun="rejected messages" columns=${COLUMNS}
        identity=${(one) => one.id} actions=${() => (filters.state ?? "open") === "open" && Object.keys(EFFECTS).map(all)}
        empty=${Object.keys(filters).length ? "None match." : "None are open."} />
    </div>
  `;
}

function Message(one) {
  const [tone, state, meaning] = stateOf(one);
  const { event_id, ordering_key } = one;
  const event = html`<${Id}>${event_id ?? "cannot be made out"}<//>`;
  const facts = {
    State: html`<${Pill} tone=${tone}>${state}<//> <${Sentence}>${meaning}<//>`,
    Cause: html`<${Text}>${one.reason}<//>`,
    Received: time(one.rejected_at),
    From: html`<${Senders} ...${one} />`,
    "Event id":
      one.state === "resent" ? html`<${Link} to="events" id=${event_id} query=${{ ordering_key }}>${event}<//>` : event,
    Attributes: pairs(one.attributes) || "none",
  };
  return html`
    <${Facts} of=${facts} />
    <${Code} title="As it was sent, ${count(one.bytes, "byte")}">${one.data}<//>
    ${one.data_base64 && html`<${Code} title="They are not UTF-8. In base64">${one.data_base64}<//>`}
  `;
}

function MessageDetails({ id }) {
  const message = useLoad([id], () => get(`rejected/${encodeURIComponent(id)}`), 10);
  const about = html`<${Link} to="rejected">All rejected messages<//>`;
  return html`
    <${Title} about=${about} actions=${message.data && actionsOn(message.data)}>${`Rejected message ${id}`}<//>
    <${Card} title="The message"><${Loaded} state=${message}>${Message}<//><//>
  `;
}

export const Rejected = ({ id }) => (id ? html`<${MessageDetails} id=${id} />` : html`<${List} />`);
