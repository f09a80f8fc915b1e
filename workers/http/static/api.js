// Talking to the server. The token stays in this tab, and only this origin can read it.

const PATIENCE_MS = 20_000;

export class Refused extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export function authorization() {
  const bytes = new TextEncoder().encode(sessionStorage.token ?? "");
  return bytes.length ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
}

async function send(path, options) {
  const response = await fetch(`api/${path}`, { ...options, headers: { ...authorization(), "Content-Type": "application/json" } });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  const { detail } = await response.json().catch(() => ({}));
  throw new Refused(response.status, detail ?? `the server answered ${response.status}`);
}

export async function get(path, query = {}) {
  return (await send(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

export async function post(path, body = {}, method = "POST") {
  return (await send(path, { method, body: JSON.stringify(body) })).json();
}

export function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/** Until `signal` ends it. A failure goes to `failed`, and the next round is tried all the same. */
export async function every(milliseconds, signal, round, failed = () => {}) {
  while (!signal.aborted) {
    await Promise.all([round().catch((error) => signal.aborted || failed(error)), pause(milliseconds)]);
  }
}

/** Server-sent events, by fetch because EventSource cannot send a token. */
export function follow(query, signal, receive) {
  return every(2000, signal, async () => {
    const response = await send(`live?${new URLSearchParams(query)}`, { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; !(read = await reader.read()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) receive(JSON.parse(line.slice(6)));
    }
  });
}
