// One event: as it was sent, as it counts now, who corrected it, and what it changed.

import { get } from "../parts/api.js";
import { Loaded, useLoad } from "../parts/load.js";
import { place } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, Code, Empty, EventLink, Facts, Id, KeyLink, Pill, Table, Text, Title } from "../parts/widgets.js";
import { pairs, time, value } from "../parts/words.js";
import { Changes } from "./changes.js";
import { Correct } from "./corrections.js";

export const Corrected = ({ as }) => as && html` <${Pill} tone="warn">${as}<//>`;

const authorOf = ({ author, from_device }) => (from_device ? "the user's own device" : (author ?? "not given"));

const CORRECTION = {
  Correction: (one) => html`<${EventLink} id=${one.event_id} position=${one.position} />`,
  Effect: (one) =>
    html`${one.effect} <${Pill} tone=${one.in_effect ? "accent" : "muted"}>${one.in_effect ? "in effect" : "overruled"}<//>`,
  Author: (one) => html`<${Text}>${authorOf(one)}<//>`,
  Reason: (one) => html`<${Text}>${one.reason ?? "not given"}<//>`,
  Received: (one) => html`<time>${time(one.received_at)}</time>`,
};

const AMENDED = {
  Field: ([name]) => html`<${Id}>${name}<//>`,
  "As first sent": ([, { before }]) => html`<${Text}>${value(before)}<//>`,
  "As amended": ([, { after }]) => html`<b><${Text}>${value(after)}<//></b>`,
};

function WhatItChanged({ event }) {
  const state = useLoad([event.position, event.projectors], () => get(`changes/${event.position}`, {}, 60), Infinity);
  return html`<${Card} title="What it changed"><${Loaded} state=${state}>${(step) => html`<${Changes} step=${step} />`}<//><//>`;
}

function Actions({ event_id, event_type, ordering_key, corrected }) {
  const choose = () => ({ choice: { event_ids: [event_id], ordering_key } });
  const undoing = { voided: ["Restore"], amended: ["Void", "Restore as sent"] }[corrected] ?? ["Void"];
  const names = [...(event_type.startsWith("projections.") ? [] : undoing), "Redact"];
  return names.map((name) => html`<${Correct} key=${name} name=${name} about="event ${event_id}" choose=${choose} />`);
}

/** The reason and author, if the event is itself a correction. */
function notes({ event_type, plain }) {
  if (!event_type.startsWith("projections.")) return {};
  const { reason, author } = JSON.parse(plain);
  const given = Object.entries({ Reason: reason, Author: author }).filter(([, text]) => text);
  return Object.fromEntries(given.map(([name, text]) => [name, value(text)]));
}

function Details({ event }) {
  const { original, plain, corrected, corrections } = event;
  const amended = Object.entries(event.amended);
  const facts = {
    Type: html`<${Id}>${event.event_type}<//><${Corrected} as=${corrected} />`,
    Key: html`<${KeyLink} of=${event.ordering_key} />`,
    Position: event.position,
    Occurred: html`<time>${time(event.occurred_at)}</time>`,
    Received: html`<time>${time(event.received_at)}</time>`,
    Attributes: html`<${Text}>${pairs(event.attributes) || "none"}<//>`,
    ...notes(event),
  };
  return html`
    <div class="page">
      <${Card} title="Event" span="half" actions=${html`<${Actions} ...${event} />`}><${Facts} of=${facts} /><//>
      <${Card} title="Projectors" span="half"><${Facts} of=${event.projectors} /><//>
      ${amended.length > 0 && html`<${Card} title="New values"><${Table} columns=${AMENDED} rows=${amended} /><//>`}
      <${Card} title="Corrections">${corrections.length ? html`<${Table} columns=${CORRECTION} rows=${corrections} />` : html`<${Empty}>None.<//>`}<//>
      <${WhatItChanged} event=${event} />
      <${Card} title="Content">
        <${Code} title="Plain form">${plain}<//>
        ${original === plain ? html`<p class="muted">It was sent like this.</p>` : html`<${Code} title="Original">${original}<//>`}
      <//>
    </div>
  `;
}

export function OneEvent({ id }) {
  const { user_id, ordering_key, position } = place().query;
  const which = { event_id: id, user_id, ordering_key, position };
  const state = useLoad(which, () => get("events/-", which));
  return html`<${Title}>${id}<//><div class="wide"><${Loaded} state=${state}>${(event) => html`<${Details} event=${event} />`}<//></div>`;
}
