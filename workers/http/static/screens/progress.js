// A learner's progress, their days of study, and the reviews that are due.

import { get } from "../parts/api.js";
import { coversUser, useGrant } from "../parts/grant.js";
import { HeatMap, QUALITIES } from "../parts/heat-map.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { link } from "../parts/place.js";
import { Plot } from "../parts/plot.js";
import { html } from "../parts/preact.js";
import { Card, Figure, Pill, Text } from "../parts/widgets.js";
import { count, day, number, percent } from "../parts/words.js";

const QUALITY_NAMES = ["Blackout", "Wrong, difficult", "Wrong, easy", "Right, difficult", "Right, easy", "Perfect"];
const HOURS = Array.from({ length: 24 }, (_, hour) => hour);
const sum = (days, of) => days.reduce((total, stats) => total + (of(stats) ?? 0), 0);

async function read(user_id) {
  const [progress, days] = [await get("users/-/progress", { user_id }), []];
  for (let offset = 0; offset !== null; ) {
    const page = await get("users/-/stats", { user_id, limit: 1000, offset });
    days.push(...page.items);
    offset = page.next_offset;
  }
  return { progress, days };
}

/** The heat map's last day: today, or the last study day if that is in the future or long ago. */
const lastShown = ({ today, last_study_date: last }) =>
  last && (last > today || Date.parse(today) - Date.parse(last) > 300 * 86_400_000) ? last : today;

export const Figures = ({ of }) => html`
  <dl class="figures wide">
    <${Figure} label="Streak" unit="best ${of.longest_streak}">${count(of.current_streak, "day")}<//>
    <${Figure} label="Items learned" unit="${number(of.items_mastered)} mastered">${number(of.total_items_learned)}<//>
    <${Figure} label="Recall rate" unit="of ${number(of.total_reviews)}">${percent(of.average_recall_rate)}<//>
    <${Figure} label="Due today" unit="and ${number(of.items_overdue)} overdue">${number(of.items_due_today)}<//>
    <${Figure} label="Study time" unit="min">${number(of.total_study_time_minutes)}<//>
  </dl>
`;

const DUE = {
  Title: (one) => html`<${Text}>${one.title ?? "–"}<//>`,
  Item: (one) => html`<${Text}>${one.item_id}<//>`,
  Due: (one) =>
    html`${day(one.date)} <${Pill} tone=${one.overdue ? "warn" : "accent"}>${one.overdue ? "overdue" : "today"}<//>`,
};

function Habits({ days }) {
  const qualities = QUALITIES.map((quality) => sum(days, (stats) => stats[`recall_quality_${quality}`]));
  const hours = HOURS.map((hour) => sum(days, (stats) => stats.hour_distribution[hour]));
  const bar = (total, quality) => html`
    <li>${QUALITY_NAMES[quality]}<progress value=${total} max=${Math.max(1, ...qualities)} aria-hidden="true" /><span class="number">${number(total)}</span></li>
  `;
  return html`
    <div class="column minor">
      <${Card} title="Recall quality" about="over all ${count(days.length, "study day")}"><ul class="bars">${qualities.map(bar).reverse()}</ul><//>
      <${Card} title="Time of day" about="local">
        <${Plot} label="Reviews by hour" bars xs=${HOURS} lines=${{ reviews: hours }} tick=${(hour) => `${hour}:00`} usual=${hours.indexOf(Math.max(...hours))} />
      <//>
    </div>
  `;
}

export function Progress({ id }) {
  const state = useLoad(id, () => read(id));
  const addressOf = coversUser(useGrant(), id) && ((at) => link("learners", id, { tab: "past", at }));
  const cards = ({ progress, days }) => html`
    <div class="page">
      <p class="wide as-of"><b>${day(progress.today)} in ${progress.timezone}</b> <span class="muted">the learner's today</span></p>
      <${Figures} of=${progress} />
      <${Card} title="Study days" about="the year to ${day(lastShown(progress))}${addressOf ? "; click a day to see its figures" : ""}"><${HeatMap} days=${days} last=${lastShown(progress)} addressOf=${addressOf} /><//>
      <${Card} title="Reviews due" span="major">
        <${PagedList} path="users/-/due" query=${{ user_id: id }} size=${10} total=${progress.items_due_today + progress.items_overdue}
          noun="reviews" columns=${DUE} identity=${(one) => one.item_id} empty="Nothing is due." />
      <//>
      <${Habits} days=${days} />
    </div>
  `;
  return html`<div class="wide"><${Loaded} state=${state}>${cards}<//></div>`;
}
