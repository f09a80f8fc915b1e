// A year of study days. The pointer or the arrow keys pick a day.

import { h } from "./dom.js";
import { count } from "./widgets.js";

const [WEEKS, CELL, LEFT, TOP, DAY] = [53, 16, 24, 14, 86_400_000];
const STEPS = { ArrowUp: -1, ArrowDown: 1, ArrowLeft: -7, ArrowRight: 7 };

export const QUALITIES = [0, 1, 2, 3, 4, 5];
export const recalls = (day) => QUALITIES.reduce((sum, quality) => sum + day[`recall_quality_${quality}`], 0);
export const dateText = (date, parts = { dateStyle: "medium" }) => new Date(date).toLocaleDateString("en-GB", { timeZone: "UTC", ...parts });

/** `last` is the last date shown; `chosen` and `choose` deal in times. */
export function heatMap(days, last, chosen, choose) {
  const end = Date.parse(last);
  const start = end - (((new Date(end).getUTCDay() + 6) % 7) + (WEEKS - 1) * 7) * DAY;
  const studied = new Map(days.map((day) => [Date.parse(day.date), day]));
  const most = Math.max(1, ...days.map(recalls));
  const describe = (time, day = studied.get(time)) =>
    `${dateText(time)}: ${day ? `${count(recalls(day), "review")}, ${count(day.new_items, "new item")}, ${day.total_study_time_minutes} min` : "no study"}`;
  const cells = Array.from({ length: (end - start) / DAY + 1 }, (_, index) => {
    const time = start + index * DAY;
    const [x, y] = [LEFT + Math.floor(index / 7) * CELL, TOP + (index % 7) * CELL];
    const level = studied.has(time) ? Math.max(1, Math.ceil((4 * recalls(studied.get(time))) / most)) : 0;
    const opensMonth = index % 7 === 0 && new Date(time).getUTCDate() <= 7 && index < (WEEKS - 1) * 7;
    const box = { x, y, width: CELL - 3, height: CELL - 3, rx: 3, onpointerover: () => choose(time) };
    return [
      opensMonth && h("text", { x, y: TOP - 5 }, dateText(time, { month: "short" })),
      h(`rect.level-${level}.${time === chosen ? "chosen" : ""}`, box),
    ];
  });
  function onkeydown(event) {
    if (!STEPS[event.key]) return;
    event.preventDefault();
    choose(Math.min(Math.max((chosen ?? end) + STEPS[event.key] * DAY, start), end));
  }
  const weekdays = ["Mon", "Wed", "Fri"].map((name, index) => h("text", { x: 0, y: TOP + 2 * index * CELL + 9 }, name));
  const label = "Reviews per day. Arrow keys move through the days.";
  return [
    h("div.heat-map", { tabindex: 0, role: "group", "aria-label": label, onkeydown },
      h("svg.heat", { viewBox: `0 0 ${LEFT + WEEKS * CELL} ${TOP + 7 * CELL}`, "aria-hidden": true }, weekdays, cells)),
    h("div.key", {}, h("output", {}, describe(chosen ?? end)), "Less ", [0, 1, 2, 3, 4].map((level) => h(`i.level-${level}`, {})), " More"),
  ];
}
