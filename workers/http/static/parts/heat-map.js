// A year of study days. The pointer or the arrow keys pick a day, and a click or Enter opens it.

import { html, useState } from "./preact.js";
import { count, day } from "./words.js";

const [WEEKS, CELL, TOP, DAY] = [53, 16, 14, 86_400_000];
const STEPS = { ArrowUp: -1, ArrowDown: 1, ArrowLeft: -7, ArrowRight: 7 };

export const QUALITIES = [0, 1, 2, 3, 4, 5];
const recalls = (stats) => QUALITIES.reduce((sum, quality) => sum + stats[`recall_quality_${quality}`], 0);

const described = (stats) =>
  `${count(recalls(stats), "review")}, ${count(stats.new_items, "new item")}, ${stats.total_study_time_minutes} min`;

/** `addressOf` returns the URL for a date. It is false if the token may not open a day. */
export function HeatMap({ days, last, addressOf }) {
  const end = Date.parse(last);
  const [chosen, choose] = useState(end);
  const start = end - (((new Date(end).getUTCDay() + 6) % 7) + (WEEKS - 1) * 7) * DAY;
  const studied = new Map(days.map((stats) => [Date.parse(stats.date), stats]));
  const most = Math.max(1, ...days.filter((stats) => Date.parse(stats.date) >= start).map(recalls));

  const open = (time) => addressOf && location.assign(addressOf(new Date(time).toISOString().slice(0, 10)));

  function cell(_, index) {
    const [time, x, y] = [start + index * DAY, Math.floor(index / 7) * CELL, TOP + (index % 7) * CELL];
    const level = studied.has(time) ? Math.max(1, Math.ceil((4 * recalls(studied.get(time))) / most)) : 0;
    const opensMonth = index % 7 === 0 && new Date(time).getUTCDate() <= 7 && index < (WEEKS - 1) * 7;
    return html`
      ${opensMonth && html`<text x=${x} y=${TOP - 5}>${day(time, { month: "short" })}</text>`}
      <rect class="level-${level} ${time === chosen ? "chosen" : ""}" x=${x} y=${y} width=${CELL - 3} height=${CELL - 3} rx="3"
        onPointerOver=${() => choose(time)} onClick=${() => open(time)} />
    `;
  }

  function onKeyDown(event) {
    if (event.key === "Enter") open(chosen);
    if (!STEPS[event.key]) return;
    event.preventDefault();
    choose(Math.min(Math.max(chosen + STEPS[event.key] * DAY, start), end));
  }

  return html`
    <div class="heat-map" tabindex="0" role="group" onKeyDown=${onKeyDown}
      aria-label="Reviews per day, with Monday at the top. Arrow keys move through the days${addressOf ? ", and Enter opens one" : ""}.">
      <svg class="heat ${addressOf ? "opens" : ""}" viewBox="0 0 ${WEEKS * CELL} ${TOP + 7 * CELL}" aria-hidden="true">
        ${Array.from({ length: (end - start) / DAY + 1 }, cell)}
      </svg>
    </div>
    <div class="key">
      <output>${day(chosen)}: ${studied.has(chosen) ? described(studied.get(chosen)) : "no study"}</output>
      Less ${[0, 1, 2, 3, 4].map((level) => html`<i class="level-${level}" />`)} More
    </div>
  `;
}
