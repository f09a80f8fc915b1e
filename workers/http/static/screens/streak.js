// Why a streak was what it was: the days around a date, and the events that changed them afterwards.

import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { Card, EventLink, Id, Link, Pill } from "../parts/widgets.js";
import { count, day, number, time } from "../parts/words.js";

const DAY = 86_400_000;
const dayAfter = (date) => new Date(Date.parse(date) + DAY).toISOString().slice(0, 10);

const COMPARED = {
  current_streak: "streak",
  longest_streak: "best streak",
  total_items_learned: "items learned",
  items_mastered: "mastered",
  total_reviews: "reviews",
  items_due_today: "due",
  items_overdue: "overdue",
  total_study_time_minutes: "minutes",
};

function reason(length, { first, last, missed, revisions }) {
  if (!first) return "There was no study day yet.";
  const run = first === last ? `on ${day(first)}` : `from ${day(first)} to ${day(last)}`;
  const how = revisions.some((one) => one.date === missed) ? "counts as missed; see its events below" : "was missed";
  const before = missed ? `${day(missed)} ${how}.` : "There was no study before it.";
  return `The streak was ${length ? `${count(length, "day")},` : "0. The last run was"} ${run}. ${before}`;
}

function AsKnown({ now, then }) {
  if (now && !then) {
    return html`<p class="muted">None of this learner's events had arrived under this id by then, so the service had no figures to give, and late events are not listed.</p>`;
  }
  const figure = (of, name) => of?.[name] ?? 0;
  const differences = Object.entries(COMPARED)
    .filter(([name]) => figure(then, name) !== figure(now, name))
    .map(([name, label]) => `${label} ${number(figure(then, name))} (now ${number(figure(now, name))})`);
  return (
    differences.length > 0 &&
    html`<p class="warning"><b>The learner was given other figures at the time.</b> From what had arrived by then: ${differences.join(", ")}.</p>`
  );
}

function Days({ id, date, streak: { first, last, missed, days }, revisions }) {
  function cell({ date: own, reviews }, index) {
    const kind = own === missed ? "missed" : own >= first && own <= last ? "run" : reviews === null ? "" : "studied";
    const words = reviews !== null ? count(reviews, "review") : own === missed ? "missed" : "no study";
    const changes = revisions.filter((one) => one.date === own);
    const skipped = index > 0 && (Date.parse(own) - Date.parse(days[index - 1].date)) / DAY - 1;
    return html`
      ${skipped > 0 && html`<li class="skipped">${count(skipped, "day")} more</li>`}
      <li class=${kind} aria-current=${own === date ? "date" : null}>
        <${Link} to="learners" id=${id} query=${{ tab: "past", at: own }}>
          <small>${day(own, { weekday: "short" })}</small>
          <b>${day(own, { day: "numeric", month: "short" })}</b>
          <small>${words}</small>
          ${changes.map((one) => html`<small class="warn">${number(one.events)} ${one.cause}</small>`)}
        <//>
      </li>
    `;
  }
  return html`<ol class="days" aria-label="The days">${days.map(cell)}</ol>`;
}

const OTHER = {
  "moved away": (other) => `to ${day(other)}`,
  "moved here": (other) => `from ${day(other)}`,
  merged: (other) => html`from <${Id}>${other}<//>`,
};

const revisionsOf = (id) => ({
  Day: ({ date }) =>
    html`<${Link} to="learners" id=${id} query=${{ tab: "history", since: date, until: dayAfter(date) }}><time>${day(date)}</time><//>`,
  What: ({ events, cause, other }) =>
    html`<span class="name">${count(events, "event")}</span> <${Pill} tone="warn">${cause}<//> ${OTHER[cause]?.(other)}`,
  Arrived: (one) => html`<time>${time(one.received_at)}</time>`,
  Events: ({ events, sample }) => html`
    ${sample.map((one) => html`<small>${one.event_type} <${EventLink} id=${one.event_id} position=${one.position} /></small>`)}
    ${events > sample.length && html`<small>and ${number(events - sample.length)} more</small>`}
  `,
});

export function Streak({ id, date, progress, streak }) {
  // In a history that was imported afterwards, every event is late.
  const revisions = streak.revisions.filter((one) => streak.as_known || one.cause !== "late");
  const flipped = streak.days.filter((one) => one.studied_as_known === (one.reviews === null)).map((one) => one.date);
  const decides = (one) => one.date === streak.missed || (Boolean(streak.as_known) && flipped.includes(one.date));
  revisions.sort(
    (a, b) => decides(b) - decides(a) || (a.date > date) - (b.date > date) || b.date.localeCompare(a.date),
  );
  return html`
    <${Card} title="Streak">
      <div class="streak">
        <p>${reason(progress?.current_streak, streak)}</p>
        <${AsKnown} now=${progress} then=${streak.as_known} />
        <${Days} id=${id} date=${date} streak=${streak} revisions=${revisions} />
      </div>
    <//>
    <${Card} title="Late and corrected events" about="of these days; those that decide a day come first">
      <${PagedList} key=${JSON.stringify(revisions)} items=${revisions} name="revisions_page" size=${5} noun="late and corrected events"
        columns=${revisionsOf(id)} empty=${streak.as_known ? "None." : "None was corrected."} />
    <//>
  `;
}
