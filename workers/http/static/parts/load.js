// Loading data by polling. Data is marked as stale when a poll fails.

import { announce, html, useEffect, useState } from "./preact.js";
import { Empty, Sentence } from "./widgets.js";

const SLOW_MS = 5000;
const SLOW = new Error("the server is slow to answer");

/** Resolves after `seconds`, or sooner if an action changes something or the tab's visibility changes. */
function waitForReload(seconds, signal) {
  return new Promise((resolve) => {
    const waiting = new AbortController();
    const end = () => resolve(waiting.abort());
    for (const name of ["changed", "visibilitychange"]) addEventListener(name, end, { signal: waiting.signal });
    signal.addEventListener("abort", end, { signal: waiting.signal });
    if (seconds < Infinity) setTimeout(end, seconds * 1000);
  });
}

/**
 * Returns `data`, the time `at` which it arrived, and the latest `error`. `key` identifies what `load` requests, and
 * a late answer for an earlier key is dropped. A hidden tab does not poll.
 */
export function useLoad(key, load, seconds = 3) {
  const id = JSON.stringify(key);
  const [state, setState] = useState({});
  useEffect(() => {
    const current = new AbortController();
    (async () => {
      for (let last = {}; !current.signal.aborted; ) {
        const reloadDue = waitForReload(document.hidden ? Infinity : seconds, current.signal);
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
        await (last.error && !document.hidden
          ? Promise.race([reloadDue, waitForReload(5, current.signal)])
          : reloadDue);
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
