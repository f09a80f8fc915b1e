// The one way to load data: again and again, each time with a deadline, and marked as stale when that fails.

import { announce, html, useEffect, useState } from "./preact.js";
import { Empty, Sentence } from "./widgets.js";

const SLOW_MS = 5000;
const SLOW = new Error("the server is slow to answer");

/** Ends after that time, or when an action has changed something or the tab is shown again. */
function rest(seconds, signal) {
  return new Promise((resolve) => {
    const waiting = new AbortController();
    const end = () => resolve(waiting.abort());
    for (const name of ["changed", "visibilitychange"]) addEventListener(name, end, { signal: waiting.signal });
    signal.addEventListener("abort", end, { signal: waiting.signal });
    if (seconds < Infinity) setTimeout(end, seconds * 1000);
  });
}

/**
 * Gives `data`, the time `at` which it came, and the latest `error`. `key` stands for what `load` asks: an answer
 * for an earlier key is never shown, however late it comes. A tab that nobody sees asks nothing.
 */
export function useLoad(key, load, seconds = 3) {
  const id = JSON.stringify(key);
  const [state, setState] = useState({});
  useEffect(() => {
    const current = new AbortController();
    (async () => {
      for (let last = {}; !current.signal.aborted; ) {
        const rested = rest(document.hidden ? Infinity : seconds, current.signal);
        if (!document.hidden) {
          const show = (latest) => current.signal.aborted || setState(latest);
          const slow =
            last.at && setTimeout(() => show({ error: SLOW, ...last }), Date.now() - last.at > 60_000 ? 200 : SLOW_MS);
          last = await load(last.data).then(
            (data) => ({ id, data, at: Date.now(), once: seconds === Infinity }),
            (error) => ({ ...(error.status === 404 ? {} : last), id, error }),
          );
          clearTimeout(slow);
          show(last);
        }
        await (last.error && !document.hidden ? Promise.race([rested, rest(5, current.signal)]) : rested);
      }
    })();
    return () => current.abort();
  }, [id]);
  return state.id === id ? state : {};
}

/** `children` is a function of the data. */
export function Loaded({ state: { data, at, error, once }, children }) {
  if (data === undefined) return html`<${Empty}>${error ? error.message : "Loading…"}<//>`;
  const then = new Date(at).toLocaleTimeString("en-GB");
  const refresh = html`<button type="button" class="quiet" onClick=${() => announce("changed")}>Refresh</button>`;
  return html`
    ${error && html`<p class="warning text" role="status"><${Sentence}>${`Stale since ${then}: ${error.message}.`}<//></p>`}
    ${once && !error && html`<p class="muted">Loaded at ${then}. ${refresh}</p>`}
    <div class=${error ? "loaded stale" : "loaded"}>${children(data)}</div>
  `;
}
