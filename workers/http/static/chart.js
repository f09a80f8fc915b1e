// A line for each projector over the last two minutes at most. The pointer or the arrow keys pick a moment for the legend.

import { h, show } from "./dom.js";
import { number } from "./widgets.js";

const SPANS = [20, 40, 60, 80, 120]; // Seconds. A page that has just opened has few samples to fill its width with.
const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [176, 44, 8, 8, 22];
const GAP_SECONDS = 6;
const COLOURS = 8;

export const series = (index) => `series-${index % COLOURS}`;

/** A round number that is no smaller, and whose quarters are round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** Through every point, level at each peak and trough, so that it never shows a value beyond those measured. */
function curve(points) {
  const slopes = points.map(([, y], index) => {
    const [[x0, y0], [x1, y1]] = [points[index - 1] ?? points[index], points[index + 1] ?? points[index]];
    const rise = Math.sign(y1 - y) * Math.min(Math.abs(y - y0), Math.abs(y1 - y));
    return (y - y0) * (y1 - y) > 0 ? (2 * rise) / (x1 - x0 || 1) : 0;
  });
  const segments = points.slice(1).map(([x, y], index) => {
    const [x0, y0] = points[index];
    const third = (x - x0) / 3;
    return `C${x0 + third},${y0 + slopes[index] * third} ${x - third},${y - slopes[index + 1] * third} ${x},${y}`;
  });
  return `M${points[0]}${segments.join("")}`;
}

export class Chart {
  samples = [];
  chosen = null;

  constructor(element) {
    this.element = element;
    element.onpointermove = (event) => this.choose(this.nearest(event.clientX - element.getBoundingClientRect().left));
    element.onpointerleave = element.onblur = () => this.choose(null);
    element.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) this.choose(this.samples[this.samples.indexOf(this.chosen ?? this.samples.at(-1)) + step] ?? this.chosen);
    };
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(element);
  }

  /** `values` is a Map from each projector's name to a number. */
  add(time, values) {
    this.samples = [...this.samples.filter((sample) => time - sample.time <= SPANS.at(-1)), { time, values }];
    this.choose(this.samples.includes(this.chosen) ? this.chosen : null);
  }

  choose(sample) {
    this.chosen = sample;
    this.draw();
  }

  x(time) {
    return LEFT + (this.width - LEFT - RIGHT) * (1 - (this.samples.at(-1).time - time) / this.span);
  }

  y(value) {
    return TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / this.top);
  }

  nearest(x) {
    return this.samples.toSorted((a, b) => Math.abs(this.x(a.time) - x) - Math.abs(this.x(b.time) - x))[0];
  }

  draw() {
    const last = this.samples.at(-1);
    if (!last || !(this.width = this.element.clientWidth)) return;
    this.span = SPANS.find((span) => span >= last.time - this.samples[0].time);
    this.top = ceiling(Math.max(1, ...this.samples.flatMap((sample) => [...sample.values.values()])));
    const [names, shown] = [[...last.values.keys()], this.chosen ?? last];
    const cursor = this.chosen && h("line.cursor", { x1: this.x(shown.time), x2: this.x(shown.time), y1: TOP, y2: this.y(0) });
    const lines = names.map((name, index) => h(`g.${series(index)}`, {}, this.line(name, shown)));
    const legend = names.map((name, index) =>
      h(`li.${series(index)}`, {}, h("i.dot", {}), name, h("b", {}, number(shown.values.get(name)))));
    show(
      this.element,
      h("svg", { width: "100%", height: HEIGHT, "aria-hidden": true }, this.axes(last.time), lines, cursor),
      h("ul.legend", {}, legend, this.chosen && h("li", {}, `${Math.round(last.time - shown.time)} s ago`)),
    );
  }

  axes(now) {
    const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
    const levels = [0, 1, 2, 3, 4].map((quarter) => (this.top * quarter) / 4).map((value) => [
      h("line.grid", { x1: LEFT, x2: this.width - RIGHT, y1: this.y(value), y2: this.y(value) }),
      h("text", { x: LEFT - 8, y: this.y(value) + 4, "text-anchor": "end" }, short.format(value)),
    ]);
    const times = [4, 3, 2, 1, 0].map((quarter) => (this.span * quarter) / 4).map((back) =>
      h("text", { x: this.x(now - back), y: HEIGHT - 4, "text-anchor": back ? "middle" : "end" }, back ? `−${back} s` : "now"));
    return h("g", {}, levels, times);
  }

  /** Where nothing was measured, nothing is drawn. */
  line(name, shown) {
    const runs = [];
    let before = -Infinity;
    for (const { time, values } of this.samples.filter((sample) => sample.values.has(name))) {
      if (time - before > GAP_SECONDS) runs.push([]);
      runs.at(-1).push([this.x(time), this.y(values.get(name))].map((value) => Math.round(10 * value) / 10));
      before = time;
    }
    return [
      h("path.area", { d: runs.map((run) => `${curve(run)}V${this.y(0)}H${run[0][0]}Z`).join("") }),
      h("path.line", { d: runs.map(curve).join("") }),
      shown.values.has(name) && h("circle.point", { cx: this.x(shown.time), cy: this.y(shown.values.get(name)), r: 4 }),
    ];
  }
}
