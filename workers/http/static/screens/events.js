// Searching the journal.

import { get } from "../parts/api.js";
import { FilterSummary, Filters, filterValues, parseTyped, submitSearch } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { useLoad } from "../parts/load.js";
import { link } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { EventLink, Id, KeyLink, Title } from "../parts/widgets.js";
import { count, number, time } from "../parts/words.js";
import { Correct } from "./corrections.js";
import { Corrected, OneEvent } from "./event.js";

const FIELDS = {
  user_id: "User",
  ordering_key: "Key, such as item:cat",
  item_id: "Item",
  event_type: "Type",
  since: "Occurred since",
  until: "Occurred before",
  received_since: "Arrived since",
  received_until: "Arrived before",
};

const COLUMNS = {
  "#Position": (one) => one.position,
  Event: (one) =>
    html`<${EventLink} id=${one.event_id} position=${one.position} /><${Corrected} as=${one.corrected} />`,
  Type: (one) => html`<${Id}>${one.event_type}<//>`,
  Key: (one) => html`<${KeyLink} of=${one.ordering_key} />`,
  Item: (one) => html`<${Id}>${one.item_id ?? "–"}<//>`,
  Occurred: (one) => html`<time>${time(one.occurred_at)}</time>`,
  Arrived: (one) => html`<time>${time(one.received_at)}</time>`,
};

function Total({ filters }) {
  const { data, error } = useLoad(filters, () => get("event-count", filters, 20), 30);
  if (error || !data) return html`<p id="total" class="muted">${error ? "The total is not known." : "Counting…"}</p>`;
  const { total, next_position } = data;
  const rest = next_position && ` or more: there was no time to count those up to position ${number(next_position)}`;
  return html`<p id="total"><b>${count(total, "event")}</b>${rest}</p>`;
}

function allThatMatch() {
  const choice = submitSearch(FIELDS);
  return { choice, stated: html`<${FilterSummary} fields=${FIELDS} values=${choice} />` };
}

function open(event) {
  event.preventDefault();
  const { user_id, ordering_key } = submitSearch(FIELDS);
  location.hash = link("events", parseTyped("id", new FormData(event.currentTarget).get("id")), {
    user_id,
    ordering_key,
  });
}

function Search() {
  const filters = filterValues(FIELDS);
  const all = (name) => html`<${Correct} name=${name} label="${name} all" about="that match" choose=${allThatMatch} />`;
  const byId = html`<form class="filters" onSubmit=${open}><label>Event id<input name="id" required /></label><button>Open</button></form>`;
  return html`
    <${Title} about="The journal, the newest first. A time is such as 2026-05-04 12:00Z, or a date." actions=${byId}>Events<//>
    <div class="card wide">
      <${Filters} fields=${FIELDS} />
      <div class="pager">
        <${Total} filters=${filters} />
        <div>${Object.keys(filters).length > 0 && html`<div class="actions">${["Void", "Restore", "Redact"].map(all)}</div>`}</div>
      </div>
      <${PagedList} path="events" query=${{ ...filters, order: "newest" }} start="to_position" seconds=${10} noun="events"
        columns=${COLUMNS} identity=${(one) => one.position} empty="None match." />
    </div>
  `;
}

export const Events = ({ id }) => (id ? html`<${OneEvent} id=${id} />` : html`<${Search} />`);
