// Routing. The screen, its filters, its page and the scroll position are all kept in the URL.

import { withoutEmpty } from "./api.js";
import { announce } from "./preact.js";

const SCROLL = "y";

export function place() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  const [screen, ...rest] = path.split("/");
  return { screen, id: decoded(rest.join("/")), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

export function link(screen, id = "", query = {}) {
  const search = String(new URLSearchParams(withoutEmpty(query)));
  return `#/${screen}${id && `/${encodeURIComponent(id.toWellFormed())}`}${search && `?${search}`}`;
}

/** Changes some parameters, and keeps the scroll position. With `replace`, it adds no history entry. */
export function change(parameters, { replace = false } = {}) {
  const { screen, id, query } = place();
  history[replace ? "replaceState" : "pushState"](null, "", link(screen, id, { ...query, ...parameters }));
  announce("moved");
}

/** A page grows as its data loads, so the saved position is restored at each resize until the user takes over. */
export function keepScrollInAddress() {
  let [targetY, timer] = [];
  // Scroll anchoring moves the page when a warning comes in above, which would look like the user taking over.
  const setTarget = (height) => {
    targetY = height;
    document.documentElement.style.overflowAnchor = height === undefined ? "" : "none";
  };
  const stopRestoring = () => setTarget(undefined);
  const seek = () => {
    if (targetY === undefined) return;
    scrollTo(0, targetY);
    if (targetY === 0) stopRestoring();
  };
  const arrive = () => {
    clearTimeout(timer);
    setTarget(Number(place().query[SCROLL]) || 0);
    seek();
  };
  const saveScroll = () => change({ [SCROLL]: Math.round(scrollY) || null }, { replace: true });
  history.scrollRestoration = "manual";
  new ResizeObserver(seek).observe(document.body);
  // `hashchange` alone comes too late: the timer could write the last screen's position into the new address.
  for (const name of ["popstate", "hashchange"]) addEventListener(name, arrive);
  for (const name of ["wheel", "touchstart", "keydown", "pointerdown"]) addEventListener(name, stopRestoring);
  addEventListener("scroll", () => {
    clearTimeout(timer);
    if (scrollY > targetY + 1) stopRestoring();
    if (targetY === undefined) timer = setTimeout(saveScroll, 150);
  });
  arrive();
}
