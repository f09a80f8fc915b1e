// Requests to the server. Every request has a deadline. The token stays in this tab, and only this origin can read it.

import { announce } from "./preact.js";

/** `status` is missing if the API did not answer. `changes` is true if the request could have changed something. */
class Failure extends Error {
  constructor(message, status, changes = false) {
    super(message);
    Object.assign(this, { status, changes });
  }
}

/** Returns a function that runs async work, at most `free` calls at once. */
function limiter(free) {
  const waiting = [];
  return async (work) => {
    if (free > 0) free -= 1;
    else await new Promise((resolve) => waiting.push(resolve));
    try {
      return await work();
    } finally {
      if (waiting.length) waiting.shift()();
      else free += 1;
    }
  };
}

// A browser opens six connections to a server, and requests that hang on PostgreSQL would take them all. So two are
// reserved for the token and status probes. Actions may use the other four, and loads may use three of those.
const [asAction, limitLoads] = [limiter(4), limiter(3)];
const asLoad = (work) => limitLoads(() => asAction(work));
const asProbe = (work) => work();

export const SCREEN_LEFT = new Failure("the screen was left");
let screen = new AbortController();

/** Aborts the loads of the screen that the user has left, so that they hold no connection. */
export function endLoads() {
  screen.abort();
  screen = new AbortController();
}

export const withoutEmpty = (query) =>
  Object.fromEntries(Object.entries(query).filter(([, value]) => (value ?? "") !== ""));

const parameters = (query) =>
  Object.entries(withoutEmpty(query)).flatMap(([name, all]) => [all].flat().map((one) => [name, one]));

function authorization() {
  const bytes = new TextEncoder().encode(sessionStorage.token ?? "");
  return bytes.length ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
}

// These fields hold column values, which keep digits that a JavaScript number would lose. With `exact`, all fields do.
const COLUMN_VALUES = new Set(["stored", "expected", "before", "after"]);

/** A load is aborted when the user leaves the screen. Actions and probes are not. */
export async function request(method, path, { query = {}, body, seconds = 10, exact = false, send = asAction } = {}) {
  const [token, deadline] = [sessionStorage.token, AbortSignal.timeout(seconds * 1000)];
  const signal = send === asLoad ? AbortSignal.any([deadline, screen.signal]) : deadline;
  const headers = { ...authorization(), "Content-Type": "application/json" };
  const changes = method !== "GET" && !body?.dry_run;
  async function exchange() {
    const address = `api/${path}?${new URLSearchParams(parameters(query))}`;
    const response = await fetch(address, { method, headers, signal, body: body && JSON.stringify(body) });
    return [response, await response.text()];
  }
  const [response, text] = await send(exchange).catch(() => {
    if (signal.aborted && !deadline.aborted) throw SCREEN_LEFT;
    const silent = deadline.aborted ? `did not answer within ${seconds} s` : "cannot be reached";
    throw new Failure(`the server ${silent}`, undefined, changes);
  });
  if (response.headers.get("content-type") !== "application/json") {
    throw new Failure(`the answer was ${response.status}, and not one of the API's`, undefined, changes);
  }
  if (!response.ok) {
    const { detail } = JSON.parse(text);
    if (response.status === 401 && token === sessionStorage.token) announce("signed-out", token && detail);
    throw new Failure(detail, response.status, changes);
  }
  return JSON.parse(text, (name, value, context) => {
    const source = (exact || COLUMN_VALUES.has(name)) && typeof value === "number" && context?.source;
    return source && source.length > 15 && source !== String(value) ? JSON.rawJSON(source) : value;
  });
}

export const get = (path, query, seconds, exact) => request("GET", path, { query, seconds, exact, send: asLoad });
export const probe = (path, seconds) => request("GET", path, { seconds, send: asProbe });
export const post = (path, body = {}, query = {}) => request("POST", path, { body, query, seconds: 130 });

/** The first update of a summary's stream. */
export const summary = (source) => asLoad(() => firstUpdate(source));

async function firstUpdate(source) {
  const options = { headers: authorization(), signal: AbortSignal.any([AbortSignal.timeout(10_000), screen.signal]) };
  try {
    const response = await fetch(`api/live?source=${source}`, options);
    if (!response.ok) throw new Failure((await response.json()).detail, response.status);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let text = "", read = await reader.read(); !read.done; read = await reader.read()) {
      text += read.value;
      const found = text.match(`event: ${source}\ndata: ([^\n]*)\n`);
      if (found) return reader.cancel().then(() => JSON.parse(found[1]).update);
    }
  } catch (error) {
    if (error.status) throw error;
  }
  throw new Failure("the server sent no update");
}
