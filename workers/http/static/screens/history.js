// A learner's events, each with what it changed.

import { Filters, filterValues } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { Card, EventLink, Id, Link, Pill, Text } from "../parts/widgets.js";
import { count, day, time, value } from "../parts/words.js";
import { Changes } from "./changes.js";

const FIELDS = {
  item_id: "Item",
  since: "Since, such as 4 May 2026",
  until: "Before",
  order: ["Order", { newest: "Newest first", oldest: "Oldest first" }],
};

const CORRECTS = { "projections.Voided": "Voids", "projections.Amended": "Amends" };

/** A field's value after any amendment. */
function field({ event, amended }, name) {
  const found = Object.hasOwn(amended, name) ? amended[name].after : event[name];
  return (found ?? null) === null ? null : html`<${Id}>${value(found)}<//>`;
}

const newValue = ([name, { before, after }]) =>
  html`<small class="warn"><${Text}>${name} ${value(before)} → ${value(after)}<//></small>`;

/** A correction links to its target event, because the changed rows are shown there. */
function Corrects({ id, step: { event_type, event } }) {
  const target = event.voided_event_id ?? event.event?.event_id;
  const notes = [event.reason, event.author && `by ${value(event.author)}`].filter(Boolean).map(value);
  return html`
    ${event.restores === true ? "Restores" : CORRECTS[event_type]} <${Link} to="events" id=${String(target)} query=${{ user_id: id }}><${Id}>${String(target)}<//><//>
    <small><${Text}>${notes.join(", ")}<//></small>
  `;
}

/** The rows are collapsed to keep the list short, unless some projector's changes had to be left out. */
function Changed({ step }) {
  const changes = html`<${Changes} step=${step} />`;
  if (!step.changes.length || Object.keys(step.left_out).length) return changes;
  return html`<details class="changed"><summary>${count(step.changes.length, "row")}</summary>${changes}</details>`;
}

const columnsFor = (id) => ({
  Event: (step) => html`
    <${Id}>${step.event_type}<//> ${step.corrected && html`<${Pill} tone="warn">${step.corrected.as}<//>`}
    <small>${step.event.event_id !== undefined && html`<${EventLink} id=${String(step.event.event_id)} position=${step.position} />`}</small>
    ${Object.entries(step.amended).map(newValue)}
  `,
  Item: (step) => field(step, "item_id"),
  Grade: (step) => field(step, "recall_quality"),
  Occurred: (step) => html`
    <time>${time(step.counted_at)}</time>
    ${step.study_day && html`<small class="name">${day(step.study_day)} in ${step.timezone}</small>`}
  `,
  Arrived: (step) => html`<time>${time(step.received_at)}</time><small>position ${step.position}</small>`,
  Changed: (step) => html`<${Object.hasOwn(CORRECTS, step.event_type) ? Corrects : Changed} id=${id} step=${step} />`,
});

export function History({ id }) {
  const query = { user_id: id, order: "newest", ...filterValues(FIELDS) };
  return html`
    <${Card} title="History" about="in order of arrival; a date is the study day in the event's own zone">
      <${Filters} fields=${FIELDS} />
      <${PagedList} path="users/-/history" query=${query} start=${query.order === "newest" ? "to_position" : "from_position"}
        seconds=${Infinity} noun="history" columns=${columnsFor(id)} identity=${(step) => step.position} empty="No events." />
    <//>
  `;
}
