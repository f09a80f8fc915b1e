// The audit log of operators' actions.

import { Filters, filterValues } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { KeyLink, Pill, Sentence, StateMeanings, Text, Title } from "../parts/widgets.js";
import { number, pairs, time } from "../parts/words.js";

const TONES = { done: "good", failed: "bad", pending: "warn", started: "muted" };
const FIELDS = {
  user_id: "User",
  text: "Who, action or details contain",
  outcome: ["Outcome", { "": "any", done: "done", failed: "failed", pending: "pending", started: "started" }],
};
const MEANINGS = {
  pending: "It had begun but was not complete when it answered. Repeat it to learn whether it is now.",
  started: "It is still running, or its process ended before it could record the outcome.",
};

function Subject({ ordering_keys, subject }) {
  const others = subject.slice(ordering_keys.join(", ").length).replace(/^, /, "");
  return html`${ordering_keys.map((key) => html`<p><${KeyLink} of=${key} /></p>`)}<${Text}>${others}<//>`;
}

const counted = ([what, times]) => html`<p><span class="name">${what.replaceAll("_", " ")} ${number(times)}</span></p>`;

const COLUMNS = {
  When: (one) => html`<time>${time(one.at)}</time>`,
  Who: (one) => html`<${Text}>${one.who}<//><small class="name">by ${one.via}</small>`,
  Action: (one) => html`<b class="name">${one.action}</b><small><${Text}>${pairs(one.details)}<//></small>`,
  Subject,
  Count: (one) => Object.entries(one.counts).map(counted),
  Outcome: ({ outcome, cause }) =>
    html`<${Pill} tone=${TONES[outcome]}>${outcome}<//>${cause && html`<small class="text"><${Sentence}>${cause}<//></small>`}`,
};

export function OperatorActions() {
  const filters = filterValues(FIELDS);
  return html`
    <${Title} about="Operators' changes and every export, by route, command or task, the latest first.">Actions<//>
    <div class="card wide">
      <${Filters} fields=${FIELDS} />
      <${PagedList} path="actions" query=${filters} noun="actions" columns=${COLUMNS} identity=${(one) => one.id}
        empty=${Object.keys(filters).length ? "None match." : "None."} />
      <${StateMeanings} meanings=${MEANINGS} shown=${Object.keys(MEANINGS)} />
    </div>
  `;
}
