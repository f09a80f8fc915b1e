// Mirrors and messages: how each stands, and what one user was sent.

import { Action } from "../parts/action.js";
import { get, post } from "../parts/api.js";
import { Loaded, useLoad } from "../parts/load.js";
import { link } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, Empty, Pill, Sentence, Table, Text, Title } from "../parts/widgets.js";
import { duration, number, time, value } from "../parts/words.js";
import { Pause } from "./projectors.js";

const TONES = { running: "good", sent: "good", backfilling: "accent", planned: "accent", due: "accent" };
const TROUBLES = ["failing", "dead", "not_deployed", "not_declared"];

const State = ({ state }) =>
  html`<${Pill} tone=${TROUBLES.includes(state) ? "bad" : (TONES[state] ?? "muted")}>${state.replaceAll("_", " ")}<//>`;

async function resend(name) {
  if (
    !(await ask(`Send every row to ${name} again?`, html`<p>Use this when the mirror's copy was lost.</p>`, "Resend"))
  )
    return;
  await post(`reactions/${name}/resend`);
  return done(`${name} will send every row again.`);
}

const REACTION = {
  Reaction: (one) => html`<b>${one.name}</b><small>${one.kind} on ${one.source}</small>`,
  State: (one) =>
    html`<${State} ...${one} />${one.cause && html`<small class="text"><${Sentence}>${one.cause}<//></small>`}`,
  "#Waiting": (one) => number(one.waiting),
  "#Oldest": (one) => duration(one.oldest_seconds),
  "#Refused": (one) =>
    one.dead_letters ? html`<a href=${link("dead-letters", "", { projector: one.name })}>${one.dead_letters}</a>` : 0,
  "#Sent": (one) => number(one.totals.sent),
  "#Expired": (one) => number(one.totals.expired),
  "Next timer": (one) => html`<time>${time(one.next_at)}</time>`,
  Actions: (one) =>
    !one.state.startsWith("not_") &&
    html`
      <div class="actions">
        ${one.kind === "mirror" && html`<${Action} label="Resend" about=${one.name} run=${() => resend(one.name)} />`}
        <${Pause} path="reactions" ...${one} />
      </div>
    `,
};

const MESSAGE = {
  Reaction: (one) => one.reaction,
  Message: (one) =>
    html`<${Text}>${one.name || "a row"}<//>${one.body !== null && html`<small class="text">${value(one.body)}</small>`}`,
  State: (one) => html`<${State} ...${one} />${one.error && html`<small class="text">${one.error}</small>`}`,
  At: (one) => html`<time>${time(one.at)}</time>`,
  Until: (one) => html`<time>${time(one.until)}</time>`,
};

function Listed({ path, query, columns, empty }) {
  const state = useLoad([path, query], () => get(path, query));
  const list = ({ items }) =>
    items.length ? html`<${Table} columns=${columns} rows=${items} />` : html`<${Empty}>${empty}<//>`;
  return html`<${Loaded} state=${state}>${list}<//>`;
}

export const Messages = ({ id }) => html`
  <${Card} title="Messages"><${Listed} path="users/-/messages" query=${{ user_id: id }} columns=${MESSAGE} empty="None was sent or is planned." /><//>
`;

export const Reactions = () => html`
  <${Title} about="Messages, timers and mirrors. Nothing is lost while a receiver is down or a reaction is paused, unless it expires.">Reactions<//>
  <div class="card wide"><${Listed} path="reactions" columns=${REACTION} empty="None is declared." /></div>
`;
