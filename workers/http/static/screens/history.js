// A learner through time: each event with what it changed, and their rows as they were.

import { get } from "../parts/api.js";
import { Filters } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { link, place } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, columnsOf, EventLink, Pill, Table, Text } from "../parts/widgets.js";
import { count, time } from "../parts/words.js";
import { Changes } from "./events.js";
import { Figures } from "./progress.js";

const STEP = {
  "#Position": (step) => step.position,
  Event: (step) => html`
    <${Text}>${step.event_type}<//> ${step.corrected && html`<${Pill} tone="warn">${step.corrected.as}<//>`}
    <small>${step.event.event_id !== undefined && html`<${EventLink} id=${String(step.event.event_id)} position=${step.position} />`}</small>
    <small><time>${time(step.occurred_at)}</time></small>
  `,
  Changed: (step) => html`<${Changes} step=${step} />`,
};

export function History({ id }) {
  const { item_id, since } = place().query;
  const latest = html`<a href=${link("events", "", { user_id: id })}>The latest events</a>`;
  return html`
    <${Card} title="History" about="in the journal's order" actions=${latest}>
      <${Filters} fields=${{ item_id: "Item", since: "Since, such as 2026-05-04" }} />
      <${PagedList} path="users/-/history" query=${{ user_id: id, item_id, since }} start="from_position" seconds=${Infinity}
        noun="history" columns=${STEP} identity=${(step) => step.position} empty="No events." />
    <//>
  `;
}

const PAST_ROWS = 100;

function PastRows({ id, at }) {
  const state = useLoad([id, at], () => get("users/-/state", { user_id: id, at }, 60), Infinity);
  const table = ([name, rows]) => html`
    <${Card} title=${name} about=${rows.length > PAST_ROWS ? `the first ${PAST_ROWS} of ${rows.length} rows` : count(rows.length, "row")}>
      <${Table} columns=${columnsOf(rows[0])} rows=${rows.slice(0, PAST_ROWS)} />
    <//>
  `;
  const past = (then) => html`
    <div class="page">
      ${Object.entries({ ...then.left_out, ...then.unreadable }).map(([what, why]) => html`<p class="warning wide text">Left out: ${what}, because ${why}.</p>`)}
      <p class="wide muted">As of ${time(then.at)}.${Object.keys(then.rows).length ? "" : " The user had no rows then."}</p>
      ${then.progress && html`<${Figures} of=${then.progress} />`}${Object.entries(then.rows).map(table)}
    </div>
  `;
  return html`<div class="wide"><${Loaded} state=${state}>${past}<//></div>`;
}

export function Past({ id }) {
  const { at } = place().query;
  return html`
    <div class="card wide"><${Filters} fields=${{ at: "A date, a time such as 2026-05-04T12:00Z, or a position" }} submit="Show" /></div>
    ${at && html`<${PastRows} id=${id} at=${at} />`}
  `;
}
