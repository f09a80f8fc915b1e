// Talking to the server. Every request has a deadline. The token stays in this tab, and only this origin can read it.

import { announce } from "./preact.js";

/** With no `status`, there was no answer. */
export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const given = (query) => Object.fromEntries(Object.entries(query).filter(([, value]) => (value ?? "") !== ""));

function authorization() {
  const bytes = new TextEncoder().encode(sessionStorage.token ?? "");
  return bytes.length ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
}

// A column can have more digits than a JavaScript number. With `exact`, so can every other value of the answer.
const COLUMN_VALUES = new Set(["stored", "expected", "before", "after"]);

export async function request(method, path, { query = {}, body, seconds = 10, exact = false } = {}) {
  const [token, signal] = [sessionStorage.token, AbortSignal.timeout(seconds * 1000)];
  const headers = { ...authorization(), "Content-Type": "application/json" };
  let [response, text] = [];
  try {
    const address = `api/${path}?${new URLSearchParams(given(query))}`;
    response = await fetch(address, { method, headers, signal, body: body && JSON.stringify(body) });
    text = await response.text();
  } catch {
    throw new Failure(
      signal.aborted ? `the server did not answer within ${seconds} s` : "the server cannot be reached",
    );
  }
  if (response.status === 401 && token === sessionStorage.token) announce("signed-out");
  if (response.headers.get("content-type") !== "application/json") {
    throw new Failure(`the answer was ${response.status}, and not one of the API's`);
  }
  if (!response.ok) throw new Failure(JSON.parse(text).detail, response.status);
  return JSON.parse(text, (name, value, context) => {
    const source = (exact || COLUMN_VALUES.has(name)) && typeof value === "number" && context?.source;
    return source && source.length > 15 && source !== String(value) ? JSON.rawJSON(source) : value;
  });
}

export const get = (path, query, seconds) => request("GET", path, { query, seconds });
export const post = (path, body = {}, query = {}) => request("POST", path, { body, query, seconds: 130 });

/** The first update of a summary's stream. */
export async function summary(source) {
  const options = { headers: authorization(), signal: AbortSignal.timeout(10_000) };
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
