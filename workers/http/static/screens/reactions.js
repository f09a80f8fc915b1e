// The state of each reaction, and the messages of one user.

import { Action } from "../parts/action.js";
import { get, post } from "../parts/api.js";
import { Loaded, useLoad } from "../parts/load.js";
import { html } from "../parts/preact.js";
import { Card, Empty, Id, Link, Pill, Sentence, StateMeanings, Table, Text, Title } from "../parts/widgets.js";
import { duration, number, time, value } from "../parts/words.js";
import { deadLettersLink } from "./dead-letters.js";
import { Pause } from "./projectors.js";

const TONES = { running: "good", sent: "good", backfilling: "accent", planned: "accent", due: "accent" };
const BAD_STATES = ["failing", "dead", "not_deployed", "not_declared"];

const State = ({ state }) =>
  html`<${Pill} tone=${BAD_STATES.includes(state) ? "bad" : (TONES[state] ?? "muted")}>${state.replaceAll("_", " ")}<//>`;

const MEANINGS = {
  planned: "Its time has not come. A later event can still change or withdraw it.",
  due: "Its time has come, and it waits for a worker. If it stays so, resume the reaction or start a worker for its queue.",
  held: "It is due, but waits for events that could withdraw it. Mend what its row names, and it goes out.",
  failing: "The receiver did not take it, and it is tried again. Once the receiver is mended, Resume tries at once.",
  dead: "The receiver refused it for good, so it is not tried again. Retry or discard it under Dead letters.",
  passed:
    "Only history called for it: imported or old events, or those from before the reaction. It is never sent, and nothing needs doing.",
  expired: "It could not be sent before its `until`, so it never will be.",
  discarded: "An operator discarded it, so it is never sent.",
};

async function resend(name, { ask }) {
  const body = html`<p>Use this when the mirror's copy was lost.</p>`;
  return (await ask(`Send every row to ${name} again?`, body, "Resend")) && post(`reactions/${name}/resend`);
}

const REACTION = {
  Reaction: (one) => html`<b class="name">${one.name}</b><small>${one.kind} on ${one.source}</small>`,
  State: (one) =>
    html`<${State} ...${one} />${one.cause && html`<small class="text"><${Sentence}>${one.cause}<//></small>`}`,
  "#Waiting": (one) => number(one.waiting),
  "#Oldest": (one) => duration(one.oldest_seconds),
  "#Refused": (one) => deadLettersLink(one.name, one.dead_letters),
  "#Sent": (one) => number(one.totals.sent),
  "#Expired": (one) => number(one.totals.expired),
  "Next timer": (one) => html`<time>${time(one.next_at)}</time>`,
  Actions: (one) =>
    !one.state.startsWith("not_") &&
    html`
      <div class="actions">
        ${one.kind === "mirror" && html`<${Action} label="Resend" about=${one.name} run=${(page) => resend(one.name, page)} />`}
        <${Pause} path="reactions" ...${one} />
      </div>
    `,
};

const MESSAGE = {
  Reaction: (one) => html`<${Link} to="reactions"><${Id}>${one.reaction}<//><//>`,
  Message: (one) =>
    html`<${Text}>${one.name || "a row"}<//>${one.body !== null && html`<small><${Text}>${value(one.body)}<//></small>`}`,
  State: (one) => html`<${State} ...${one} />${one.error && html`<small><${Text}>${one.error}<//></small>`}
    ${one.state === "dead" && html`<small><${Link} to="dead-letters" query=${{ projector: one.reaction, ordering_key: one.ordering_key }}>Retry or discard it<//></small>`}`,
  At: (one) => html`<time>${time(one.at)}</time>`,
  Until: (one) => html`<time>${time(one.until)}</time>`,
};

function Listed({ path, query, columns, empty, meanings = {} }) {
  const state = useLoad([path, query], () => get(path, query));
  const list = ({ items }) =>
    items.length
      ? html`<${Table} columns=${columns} rows=${items} /><${StateMeanings} meanings=${meanings} shown=${items.map((one) => one.state)} />`
      : html`<${Empty}>${empty}<//>`;
  return html`<${Loaded} state=${state}>${list}<//>`;
}

export const Messages = ({ id }) => html`
  <${Card} title="Messages"><${Listed} path="users/-/messages" query=${{ user_id: id }} columns=${MESSAGE} meanings=${MEANINGS} empty="None was sent or is planned." /><//>
`;

export const Reactions = () => html`
  <${Title} about="Messages, timers and mirrors. Nothing is lost while a receiver is down or a reaction is paused, unless it expires.">Reactions<//>
  <div class="card wide"><${Listed} path="reactions" columns=${REACTION} empty="None is declared." /></div>
`;
