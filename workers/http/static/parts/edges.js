// The lines of a diagram. They join each element with `data-gives` to the elements whose `data-takes` matches.

import { html, useLayoutEffect, useRef, useState } from "./preact.js";

const DETOUR_MARGIN = 12; // The gap, in pixels, between a line and the nodes that it goes around.

function curve([x1, y1], [x2, y2]) {
  const middle = (x1 + x2) / 2;
  return `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`;
}

/** A line around other nodes. It ends at whichever side of its target it can reach without crossing the target. */
function detour([x1, y1], [left, y2], [right]) {
  const [detourX, end] = left > x1 ? [left - DETOUR_MARGIN, left] : [Math.max(x1, right) + DETOUR_MARGIN, right];
  return `M${x1} ${y1}H${detourX}V${y2}H${end}`;
}

function measured(box) {
  const origin = box.getBoundingClientRect();
  function point(element, side) {
    const { top, height } = element.getBoundingClientRect();
    const x = (element.closest(".node") ?? element).getBoundingClientRect()[side];
    return [x - origin.left, top + Math.min(height / 2, 12) - origin.top];
  }
  function edge(from, to) {
    const isLookup = to.matches(".lookup");
    const isHeld = from.closest(".node:is(.warn, .bad, .accent)");
    const d = (isLookup ? detour : curve)(point(from, "right"), point(to, "left"), point(to, "right"));
    return { d, class: [isLookup && "lookup", isHeld && "held"].filter(Boolean).join(" ") };
  }
  const givers = Map.groupBy(box.querySelectorAll("[data-gives]"), (one) => one.dataset.gives);
  const takers = [...box.querySelectorAll("[data-takes]")];
  return takers.flatMap((to) => (givers.get(to.dataset.takes) ?? []).map((from) => edge(from, to)));
}

/** The lines only repeat what the nodes say, so a screen reader skips them. */
export function Edges({ children }) {
  const [box, [edges, setEdges]] = [useRef(), useState([])];
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => setEdges(measured(box.current)));
    observer.observe(box.current);
    return () => observer.disconnect();
  }, [children]);
  return html`
    <div class="diagram" ref=${box}>
      <svg aria-hidden="true">
        <marker id="arrow" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="5" markerHeight="5" orient="auto"><polygon points="0,0 6,3 0,6" /></marker>
        ${edges.map((edge) => html`<path ...${edge} marker-end="url(#arrow)" />`)}
      </svg>
      ${children}
    </div>
  `;
}
