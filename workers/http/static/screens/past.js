// A learner as they were at the end of a study day, at a time or at a position.

import { get } from "../parts/api.js";
import { Filters } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { place } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, Empty } from "../parts/widgets.js";
import { count, day, time } from "../parts/words.js";
import { Figures } from "./progress.js";
import { Streak } from "./streak.js";

function Rows({ tables }) {
  const { query } = place();
  const table = ([name, rows]) => html`
    <details key=${name} open=${`${name}_page` in query || undefined}>
      <summary><b>${name}</b> <small>${count(rows.length, "row")}</small></summary>
      <${PagedList} items=${rows} name="${name}_page" size=${10} noun=${name} />
    </details>
  `;
  const every = Object.entries(tables).map(table);
  return html`<${Card} title="Rows">${every.length ? every : html`<${Empty}>The user had no rows then.<//>`}<//>`;
}

function StateAt({ id, at }) {
  const state = useLoad([id, at], () => get("users/-/state", { user_id: id, at, explain: true }, 60), Infinity);
  const past = (then) => html`
    <div class="page">
      ${Object.entries({ ...then.left_out, ...then.unreadable }).map(([what, why]) => html`<p class="warning wide text">Left out: ${what}, because ${why}.</p>`)}
      <p class="wide as-of"><b>${day(then.date)} in ${then.timezone}</b> <span class="muted">as of <time>${time(then.at)}</time></span></p>
      ${then.progress && html`<${Figures} of=${then.progress} />`}
      ${then.streak && html`<${Streak} id=${id} date=${then.date} progress=${then.progress} streak=${then.streak} />`}
      <${Rows} key=${state.at} tables=${then.rows} />
    </div>
  `;
  return html`<div class="wide past"><${Loaded} state=${state}>${past}<//></div>`;
}

export function Past({ id }) {
  const { at } = place().query;
  return html`
    <div class="wide"><${Filters} fields=${{ at: "A study day such as 4 May 2026, a time, or a position" }} submit="Show" /></div>
    ${at ? html`<${StateAt} id=${id} at=${at} />` : html`<div class="card wide"><${Empty}>Give a date to see the figures at the end of that day, and what made the streak.<//></div>`}
  `;
}
