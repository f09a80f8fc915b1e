// Where the user is. The screen, its filters, its page and the scroll position are all in the address.

import { given } from "./api.js";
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
  const search = String(new URLSearchParams(given(query)));
  return `#/${screen}${id && `/${encodeURIComponent(id.toWellFormed())}`}${search && `?${search}`}`;
}

/** Change some parameters, and stay at the same height. `replace` leaves no step for the Back button. */
export function change(parameters, { replace = false } = {}) {
  const { screen, id, query } = place();
  history[replace ? "replaceState" : "pushState"](null, "", link(screen, id, { ...query, ...parameters }));
  announce("moved");
}

/** A page grows as its data comes, so the position is sought until it is reached or the user takes over. */
export function keepScrollInAddress() {
  let [sought, timer] = [];
  // Scroll anchoring moves the page when a warning comes in above, which would look like the user taking over.
  const aimAt = (height) => {
    sought = height;
    document.documentElement.style.overflowAnchor = height === undefined ? "" : "none";
  };
  const giveUp = () => aimAt(undefined);
  const seek = () => {
    if (sought === undefined) return;
    scrollTo(0, sought);
    if (sought === 0) giveUp();
  };
  const arrive = () => {
    clearTimeout(timer);
    aimAt(Number(place().query[SCROLL]) || 0);
    seek();
  };
  const note = () => change({ [SCROLL]: Math.round(scrollY) || null }, { replace: true });
  history.scrollRestoration = "manual";
  new ResizeObserver(seek).observe(document.body);
  // `hashchange` alone comes too late: the timer could write the last screen's position into the new address.
  for (const name of ["popstate", "hashchange"]) addEventListener(name, arrive);
  for (const name of ["wheel", "touchstart", "keydown", "pointerdown"]) addEventListener(name, giveUp);
  addEventListener("scroll", () => {
    clearTimeout(timer);
    if (scrollY > sought + 1) giveUp();
    if (sought === undefined) timer = setTimeout(note, 150);
  });
  arrive();
}
