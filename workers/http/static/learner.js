// One learner: progress, a year of study, and the reviews that are due.

import { every, get } from "./api.js";
import { $, h, show } from "./dom.js";
import { QUALITIES, dateText, heatMap } from "./heat-map.js";
import { actions, ago, button, count, empty, figure, heading, number, pill, table } from "./widgets.js";

const PAGE = 10;
const YEAR = 371;
const QUALITY_NAMES = ["Blackout", "Wrong, difficult", "Wrong, easy", "Right, difficult", "Right, easy", "Perfect"];

export function openLearner(id, signal) {
  document.title = `${id} · Projections`;
  const view = { offset: 0, day: null };
  // The id goes in the query, because a browser would read `..` in a path as a step up.
  const read = (what, query) => get(`users/-/${what}`, { user_id: id, ...query });
  const draw = (about, ...cards) => signal.aborted || show($("learner"), title(id, about), cards);
  const fail = (error) => draw("", h("section.card.wide", { "data-key": "problem" }, empty(error.message)));

  async function load() {
    const progress = await read("progress");
    const [days, due] = await Promise.all([read("stats", { limit: YEAR }), read("due", { limit: PAGE, offset: view.offset })]);
    Object.assign(view, { progress, days: days.items, due });
    render();
  }

  function render() {
    const { progress, days, due, offset, day } = view;
    const choose = (day) => Object.assign(view, { day }) && render();
    const turn = (offset) => Object.assign(view, { offset }) && load();
    const last = lastShown(progress);
    draw(
      `Last active ${ago(progress.last_activity)}`,
      figures(progress),
      h("section.card.wide", {}, heading("Study days", h("span", {}, `the year to ${dateText(last)}`)), heatMap(days, last, day, choose)),
      h("section.card.major", { "aria-label": "Reviews due" }, reviews(progress, due, offset, turn)),
      h("div.column.minor", {}, h("section.card", {}, qualities(days)), h("section.card", {}, hours(days))),
    );
  }

  draw("Loading…");
  every(3000, signal, load, fail);
}

/** Today, unless the year up to it would miss the last study day. */
function lastShown({ today, last_study_date: last }) {
  return last && (last > today || Date.parse(today) - Date.parse(last) > 300 * 86_400_000) ? last : today;
}

const title = (id, about) =>
  h("div.title.wide", {}, h("a", { href: "#/" }, "← Overview"), h("h1.text", {}, h("bdi", {}, id)), h("p.muted", {}, about));

function figures(progress) {
  return h(
    "dl.figures.wide", {},
    figure("Streak", number(progress.current_streak), `${progress.current_streak === 1 ? "day" : "days"} · best ${progress.longest_streak}`),
    figure("Items learned", number(progress.total_items_learned), `${number(progress.items_mastered)} mastered`),
    figure("Recall rate", `${Math.round(100 * progress.average_recall_rate)}%`, `of ${number(progress.total_reviews)}`),
    figure("Due today", number(progress.items_due_today), `and ${number(progress.items_overdue)} overdue`),
    figure("Study time", number(progress.total_study_time_minutes), "min"),
  );
}

function reviews(progress, { items, next_offset }, offset, turn) {
  const rows = items.map(({ item_id, title, date, overdue }) =>
    h("tr", { "data-key": item_id },
      h("td.text", {}, h("bdi", {}, title ?? "–")),
      h("td.text.muted", {}, h("bdi", {}, item_id)),
      h("td", {}, dateText(date)),
      h("td.number", {}, overdue ? pill("warn", "overdue") : pill("accent", "today"))));
  const turner = (label, to) => h("span", { "data-key": label }, button(label, "page of reviews", () => turn(to)));
  const total = progress.items_due_today + progress.items_overdue;
  const pages = actions(offset > 0 && turner("Previous", offset - PAGE), next_offset != null && turner("Next", next_offset));
  return [
    heading("Reviews due", items.length > 0 && h("span", {}, `${offset + 1}–${offset + items.length} of ${number(total)}`), pages),
    items.length ? table(["Title", "Item", "Due", "(State)"], rows) : empty("Nothing is due."),
  ];
}

function qualities(days) {
  const totals = QUALITIES.map((quality) => days.reduce((sum, day) => sum + day[`recall_quality_${quality}`], 0));
  const bars = totals.map((value, quality) =>
    h("li", {}, QUALITY_NAMES[quality], h("progress", { value, max: Math.max(1, ...totals), "aria-hidden": true }), h("span.number", {}, number(value))));
  return [heading("Recall quality", h("span", {}, `over ${count(days.length, "study day")}`)), h("ul.bars", {}, bars.reverse())];
}

function hours(days) {
  const totals = Array.from({ length: 24 }, (_, hour) => days.reduce((sum, day) => sum + (day.hour_distribution[hour] ?? 0), 0));
  const most = Math.max(1, ...totals);
  const bars = totals.map((value, hour) => {
    const height = 2 + (88 * value) / most;
    return [
      h("rect", { x: hour * 16, y: 90 - height, width: 12, height, rx: 2 }, h("title", {}, `${hour}:00, ${count(value, "review")}`)),
      hour % 6 === 0 && h("text", { x: hour * 16, y: 106 }, `${hour}:00`),
    ];
  });
  const label = `Reviews by hour; most at ${totals.indexOf(Math.max(...totals))}:00`;
  return [heading("Time of day", h("span", {}, "local")), h("svg.hours", { viewBox: "0 0 380 110", role: "img", "aria-label": label }, bars)];
}
