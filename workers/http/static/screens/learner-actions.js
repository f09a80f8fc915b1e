// The actions on a learner, such as export, merge and erase.

import { Action, localOutcome, Warnings } from "../parts/action.js";
import { get, post, request } from "../parts/api.js";
import { parseUserId } from "../parts/filters.js";
import { html } from "../parts/preact.js";
import { Id, Text } from "../parts/widgets.js";
import { count, number } from "../parts/words.js";
import { confirmByTyping, REASON } from "./corrections.js";

// The id goes in the query, because a browser would read `..` in a path as the parent folder.
const send = (what, user_id, body) => post(`users/-/${what}`, body, { user_id });

async function download(user_id) {
  const held = await request("GET", "users/-/export", { query: { user_id }, seconds: 70, exact: true });
  const href = URL.createObjectURL(new Blob([JSON.stringify(held, null, 2)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `${user_id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
  const lacks = held.dead_letters
    ? ""
    : ". It lacks dead letters, rejected and unsent messages, which need the scope operate";
  return localOutcome("done", `the export has ${count(held.events.length, "event")}${lacks}`);
}

async function merge(id, { ask }) {
  const field = html`<label>The user who stays<input name="into" required autocomplete="off" /></label>`;
  const { into } = (await ask(`Merge ${id} into whom?`, field, "Continue")) ?? {};
  if (!into) return;
  const into_user_id = parseUserId(into);
  const forecast = await send("merge", id, { into_user_id, dry_run: true });
  if (forecast.done) return forecast;
  const body = html`
    <${Warnings} of=${forecast} />
    <p>${count(forecast.events, "event")} and all later ones move to <${Id}>${forecast.into_user_id}<//>, who has
      ${" "}${number(forecast.events_there)}. Unmerge, on this page, takes that back.</p>${REASON}
  `;
  const asked = await ask(`Merge ${id} into ${forecast.into_user_id}?`, body, "Merge");
  return asked && send("merge", id, { into_user_id, reason: asked.reason || null });
}

async function unmerge(id, { ask }) {
  const { from_user_id, merges } = await send("unmerge", id, { dry_run: true });
  const body = html`<p>Their events no longer count for <${Id}>${from_user_id}<//>. It voids ${count(merges, "merge")}.</p>${REASON}`;
  const asked = await ask(`Unmerge ${id}?`, body, "Unmerge");
  return asked && send("unmerge", id, { reason: asked.reason || null });
}

async function erase(id, { ask }) {
  const { user_ids, events } = await get("users/-/erasure", { user_id: id }, 60);
  const body = html`
    ${user_ids.length > 1 && html`<p class="warning">These ids are one person, and all are erased: <${Text}>${user_ids.join(", ")}<//>.</p>`}
    <p>Their ${count(events, "event")}, their rows and their messages are removed for good, and their later events are dropped.</p>
    ${confirmByTyping("erase")}
  `;
  return (await ask(`Erase ${id}?`, body, "Erase")) && send("erase", id);
}

async function readmit(id, { ask }) {
  const body = html`<p>Events with this id that occur from now on are accepted. Nothing that was erased comes back.</p>`;
  return (await ask(`Readmit ${id}?`, body, "Readmit")) && send("readmit", id);
}

const ACTIONS = {
  Export: ["read", download],
  Replay: ["operate", (user_id) => post("replay", { user_id })],
  Merge: ["operate", merge],
  Unmerge: ["operate", unmerge],
  Erase: ["erase", erase],
  "Check erasure": ["erase", (id) => send("erase", id)],
  Readmit: ["operate", readmit],
};

export function LearnerAction({ label, id }) {
  const [scope, run] = ACTIONS[label];
  return html`<${Action} label=${label} about=${id} scope=${scope} run=${(page) => run(id, page)} />`;
}
