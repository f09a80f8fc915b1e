// Charts, drawn by uPlot. The pointer or the arrow keys pick a moment for the legend.

import { html, useEvents, useLayoutEffect, useRef, useState } from "./preact.js";
import { number } from "./words.js";

const [HEIGHT, COLOURS] = [176, 8];
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const series = (index) => `series-${index % COLOURS}`;

function options(box, { bars, tick }, choose) {
  const colours = [...box.querySelectorAll(".dot")].map((dot) => getComputedStyle(dot).backgroundColor);
  const { color, borderTopColor: stroke } = getComputedStyle(box);
  const axis = { stroke: color, ticks: { show: false }, grid: { stroke, width: 1 }, font: "11px system-ui" };
  const paths = bars ? uPlot.paths.bars({ size: [0.7] }) : undefined;
  const line = (colour) => ({
    stroke: colour,
    fill: bars && colour,
    width: bars ? 0 : 2,
    points: { show: false },
    paths,
  });
  return {
    width: box.clientWidth,
    height: HEIGHT,
    legend: { show: false },
    cursor: { y: false, drag: { x: false } },
    hooks: { setCursor: [(plot) => choose(plot.cursor.idx)] },
    scales: {
      x: { time: false, range: (_, low, high) => (bars ? [low - 0.5, high + 0.5] : [Math.min(low, -20), 0]) },
      y: { range: (_plot, _low, high) => [0, Math.max(1, high * 1.1)] },
    },
    axes: [
      { ...axis, size: 28, space: 80, grid: { show: false }, values: (_, ticks) => ticks.map(tick) },
      { ...axis, size: 44, values: (_, ticks) => ticks.map(short.format) },
    ],
    series: [{}, ...colours.map(line)],
  };
}

/** `lines` maps each name to its values at `xs`, with null where nothing was measured. `usual` is the legend's default index. */
export function Plot({ label, xs, lines, tick, bars, usual = xs.length - 1 }) {
  const [box, plot] = [useRef(), useRef()];
  const [chosen, choose] = useState(null);
  const [names, data] = [Object.keys(lines), [xs, ...Object.values(lines)]];
  useEvents("themed");
  useLayoutEffect(() => {
    plot.current = new uPlot(options(box.current, { bars, tick }, choose), data, box.current.firstElementChild);
    const sizing = new ResizeObserver(([{ contentRect }]) =>
      requestAnimationFrame(() => plot.current.setSize({ width: contentRect.width, height: HEIGHT })),
    );
    sizing.observe(box.current);
    return () => {
      sizing.disconnect();
      plot.current.destroy();
    };
  }, [String(names), document.documentElement.dataset.theme]);
  useLayoutEffect(() => plot.current.setData(data), [String(data)]);

  const index = Math.min(chosen ?? usual, xs.length - 1);
  function onKeyDown({ key }) {
    const to = xs[index + { ArrowLeft: -1, ArrowRight: 1 }[key]];
    if (to !== undefined) plot.current.setCursor({ left: plot.current.valToPos(to, "x"), top: 0 });
  }
  const entry = (name, place) =>
    html`<li class=${series(place)}><i class="dot" />${name}<b>${number(lines[name][index])}</b></li>`;
  return html`
    <div class="chart" ref=${box} tabindex="0" role="group" aria-label="${label}. Arrow keys move along it."
      onKeyDown=${onKeyDown} onBlur=${() => plot.current.setCursor({ left: -10, top: -10 })}>
      <div />
      <ul class="legend">${names.map(entry)}${index >= 0 && html`<li>${tick(xs[index])}</li>`}</ul>
    </div>
  `;
}
