// The events that an app has recorded in its own transactions, and that are not in the journal yet.

import { get } from "../parts/api.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { html } from "../parts/preact.js";
import { Card, Figure, Id, KeyLink, Link, Sentence, Text, Title } from "../parts/widgets.js";
import { count, duration, number, time } from "../parts/words.js";

const ABOUT =
  "Events that an app has committed with projection_engine.record, until a worker moves them into the journal.";

const WORKERS = "Check that a worker of this release runs (`celery -A workers worker`), and on ";

function Holdup({ cause, paused }) {
  const why = cause ? `The inbox is held up: ${cause}.` : "The entries are late, and no worker has said why.";
  const resume = html`<p><${Link} to="">Resume ${paused.join(", ")} on the overview<//>, so that events can be checked.</p>`;
  return html`
    <div class="warning wide" role="status">
      <p class="text"><b><${Sentence}>${why}<//></b></p>
      ${paused.length > 0 && resume}
      <p><${Sentence}>${WORKERS}<//><${Link} to="map">the map<//> that no inline projector is stuck.</p>
      <p>Nothing is lost: the entries move once the cause is gone.</p>
    </div>
  `;
}

const standing = ({ waiting, waiting_exact, oldest_seconds, is_late, ...why }) => html`
  <div class="column">
    <dl class="figures">
      <${Figure} label="Waiting" unit=${waiting_exact ? "" : "or more"} tone=${is_late ? "warn" : ""}>${number(waiting)}<//>
      <${Figure} label="Longest wait" tone=${is_late ? "warn" : ""}>${waiting ? duration(oldest_seconds) : "–"}<//>
    </dl>
    ${(why.cause || is_late) && html`<${Holdup} ...${why} />`}
  </div>
`;

function fateOf({ erased, checked_by }, paused) {
  const stopped = checked_by.filter((name) => paused.includes(name));
  if (erased) return "It will be dropped, as its key is erased.";
  if (stopped.length) return `It waits for ${stopped.join(", ")} to be resumed.`;
  return checked_by.length > 0 && `It must be checked by ${checked_by.join(", ")}.`;
}

function notesOf({ events, invalid }, paused) {
  const rejection = invalid && `${events.length ? "A part of it" : "It"} will be rejected: ${invalid}.`;
  const dropped = !invalid && !events.length && "It will be dropped, as a reader finds no event in it.";
  return [...new Set([...events.map((one) => fateOf(one, paused)), rejection, dropped])].filter(Boolean);
}

const lines = (cell) => (entry) => entry.events.map((one) => html`<p>${cell(one)}</p>`);

const columnsFor = (paused) => ({
  Recorded: (one) => html`<time>${time(one.recorded_at)}</time>`,
  "User or key": lines((one) => html`<${KeyLink} of=${one.ordering_key} />`),
  Type: lines((one) => html`<${Id}>${one.event_type}<//>`),
  Event: (entry) => [
    lines((one) => html`<${Id}>${one.event_id}<//>`)(entry),
    entry.more_events > 0 && html`<small>and ${count(entry.more_events, "other")}</small>`,
  ],
  Note: (one) => notesOf(one, paused).map((note) => html`<p><${Text}>${note}<//></p>`),
});

export function Inbox() {
  const state = useLoad([], () => get("inbox"));
  const empty = state.data?.ever_used === false ? "No app has recorded an event here yet." : "Nothing waits.";
  return html`
    <${Title} about=${ABOUT}>Inbox<//>
    <div class="wide"><${Loaded} state=${state}>${standing}<//></div>
    <${Card} title="Entries" about="the oldest first; the later events of a key wait behind its first">
      <${PagedList} path="inbox/entries" start="cursor" noun="entries" columns=${columnsFor(state.data?.paused ?? [])}
        identity=${(one) => one.id} empty=${empty} />
    <//>
  `;
}
