// The event explorer: search the journal, and look at one event.

import { Action } from "../parts/action.js";
import { get, post } from "../parts/api.js";
import { chosen, Filters } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { link, place } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, Code, Empty, EventLink, Facts, KeyLink, Pill, Table, Text, Title } from "../parts/widgets.js";
import { count, pairs, time, value } from "../parts/words.js";

const FIELDS = {
  user_id: "User",
  ordering_key: "Or key, such as item:cat",
  event_type: "Type",
  since: "Since",
  until: "Until",
};
const VERBS = {
  void: [
    "Void",
    "voided",
    "The read models will be as if it had never been sent. It stays in the journal, and can be restored.",
  ],
  restore: ["Restore", "restored", "It will count again as it was first sent."],
};
export const REASON = html`<label>Reason, which is kept in the journal<input name="reason" maxlength="1000" /></label>`;

async function correct(verb, choice) {
  const [label, past, consequence] = VERBS[verb];
  const { events, sample, to_position } = await post(`events/${verb}`, { ...choice, dry_run: true });
  if (!events) return notDone(`Nothing was ${past}: no event is left that this would change.`);
  const named = sample.map(
    (one) => html`<li class="text">${one.event_type} ${one.event_id} of ${one.ordering_key}</li>`,
  );
  const body = html`<ul>${named}${events > sample.length && html`<li>and ${events - sample.length} more</li>`}</ul><p>${consequence}</p>${REASON}`;
  const asked = await ask(`${label} ${count(events, "event")}?`, body, label);
  if (!asked) return;
  const { corrected, rejected, waiting, reasons } = await post(`events/${verb}`, {
    ...choice,
    to_position,
    reason: asked.reason || null,
  });
  const left = [rejected && `${rejected} rejected`, waiting && `${waiting} must wait`].filter(Boolean).join(", ");
  const text = `${count(corrected, "event")} ${past}${left ? `; ${left}: ${reasons[0]}` : ""}.`;
  return (corrected && !left ? done : notDone)(text);
}

const Correct = ({ verb, label = VERBS[verb][0], about, choice }) =>
  html`<${Action} label=${label} about=${about} run=${() => correct(verb, choice)} />`;

const Corrected = ({ as }) => as && html` <${Pill} tone="warn">${as}<//>`;

const COLUMNS = {
  "#Position": (one) => one.position,
  Event: (one) =>
    html`<${EventLink} id=${one.event_id} position=${one.position} /><${Corrected} as=${one.corrected} />`,
  Type: (one) => html`<${Text}>${one.event_type}<//>`,
  Key: (one) => html`<${KeyLink} of=${one.ordering_key} />`,
  Occurred: (one) => html`<time>${time(one.occurred_at)}</time>`,
};

/** What one event did to the rows. */
export function Changes({ step: { changes, left_out, unreadable } }) {
  const column = (kind, [name, { before, after }]) =>
    `${name} ${kind === "changed" ? `${value(before)} → ` : ""}${value(after)}`;
  const row = ({ table, key, kind, columns }) => html`
    <li class="text">
      <b>${table}</b> ${Object.values(key).slice(1).join(", ")} ${kind !== "changed" && html`<${Pill} tone="muted">${kind}<//>`}
      ${
        kind !== "deleted" &&
        html`<small>${Object.entries(columns)
          .map((one) => column(kind, one))
          .join("; ")}</small>`
      }
    </li>
  `;
  const notes = [
    ...Object.entries(left_out).map(([name, why]) => `${name}: ${why}`),
    ...(unreadable ? [`It cannot be read: ${unreadable}`] : []),
  ];
  if (!changes.length && !notes.length) return html`<p class="muted">No row.</p>`;
  return html`<ul class="changes">${changes.filter((one) => one.kind !== "changed" || Object.keys(one.columns).length).map(row)}${notes.map((note) => html`<li class="text warn">${note}</li>`)}</ul>`;
}

function WhatItChanged({ event }) {
  const state = useLoad([event.position, event.projectors], () => get(`changes/${event.position}`, {}, 60), Infinity);
  return html`<${Card} title="What it changed"><${Loaded} state=${state}>${(step) => html`<${Changes} step=${step} />`}<//><//>`;
}

function Details({ event }) {
  const { event_id, ordering_key, original, plain, corrected, corrections } = event;
  const [about, choice] = [`event ${event_id}`, { event_ids: [event_id], ordering_key }];
  const actions = !event.event_type.startsWith("projections.") && [
    corrected !== "voided" && html`<${Correct} verb="void" about=${about} choice=${choice} />`,
    corrected && html`<${Correct} verb="restore" about=${about} choice=${choice} />`,
  ];
  const facts = {
    Type: html`${event.event_type}<${Corrected} as=${corrected} />`,
    Key: html`<${KeyLink} of=${event.ordering_key} />`,
    Position: event.position,
    Occurred: time(event.occurred_at),
    Received: time(event.received_at),
    Attributes: pairs(event.attributes) || "none",
  };
  const columns = {
    Correction: COLUMNS.Event,
    Type: COLUMNS.Type,
    "In effect": (one) => (one.in_effect ? "yes" : "no"),
  };
  return html`
    <div class="page">
      <${Card} title="Event" span="half" actions=${actions}><${Facts} of=${facts} /><//>
      <${Card} title="Projectors" span="half"><${Facts} of=${event.projectors} /><//>
      <${Card} title="Content">
        <${Code} title="Plain form">${plain}<//>
        ${original === plain ? html`<p class="muted">It was sent like this.</p>` : html`<${Code} title="Original">${original}<//>`}
      <//>
      <${WhatItChanged} event=${event} />
      <${Card} title="Corrections">${corrections.length ? html`<${Table} columns=${columns} rows=${corrections} />` : html`<${Empty}>None.<//>`}<//>
    </div>
  `;
}

function OneEvent({ id }) {
  const { user_id, ordering_key, position } = place().query;
  const which = { event_id: id, user_id, ordering_key, position };
  const state = useLoad(which, () => get("events/-", which));
  return html`<${Title}>${id}<//><div class="wide"><${Loaded} state=${state}>${(event) => html`<${Details} event=${event} />`}<//></div>`;
}

function Search() {
  const filters = chosen(FIELDS);
  function open(event) {
    event.preventDefault();
    const { user_id, ordering_key } = filters;
    location.hash = link("events", new FormData(event.currentTarget).get("id"), { user_id, ordering_key });
  }
  const actions = () =>
    Object.keys(filters).length > 0 &&
    Object.keys(VERBS).map(
      (verb) => html`<${Correct} verb=${verb} label="${VERBS[verb][0]} all" about="that match" choice=${filters} />`,
    );
  const byId = html`<form class="filters" onSubmit=${open}><label>Event id<input name="id" required /></label><button>Open</button></form>`;
  return html`
    <${Title} about="The journal, the newest first." actions=${byId}>Events<//>
    <div class="card wide">
      <${Filters} fields=${FIELDS} />
      <${PagedList} path="events" query=${{ ...filters, order: "newest" }} start="to_position" seconds=${10} noun="events"
        columns=${COLUMNS} identity=${(one) => one.position} actions=${actions} empty="None match." />
    </div>
  `;
}

export const Events = ({ id }) => (id ? html`<${OneEvent} id=${id} />` : html`<${Search} />`);
