// One learner: whether their rows are up to date, their history and rows, and what can be done to them.

import { Action } from "../parts/action.js";
import { get, post, request } from "../parts/api.js";
import { Filters } from "../parts/filters.js";
import { useScope } from "../parts/grant.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { link, place } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, Empty, LearnerLink, Sentence, Title } from "../parts/widgets.js";
import { count, pairs } from "../parts/words.js";
import { REASON } from "./events.js";
import { History, Past } from "./history.js";
import { Progress } from "./progress.js";
import { Messages } from "./reactions.js";

// The id goes in the query, because a browser would read `..` in a path as a step up.
const send = (what, user_id, body) => post(`users/-/${what}`, body, { user_id });

async function download(user_id) {
  const held = await request("GET", "users/-/export", { query: { user_id }, seconds: 70, exact: true });
  const href = URL.createObjectURL(new Blob([JSON.stringify(held, null, 2)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `${user_id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
  const lacks = held.dead_letters
    ? ""
    : " It lacks dead letters, rejected and unsent messages, which need the scope operate.";
  return done(`The export has ${count(held.events.length, "event")}.${lacks}`);
}

async function merge(id) {
  const into = await ask(
    `Merge ${id} into whom?`,
    html`<label>The user who stays<input name="into_user_id" required /></label>`,
    "Continue",
  );
  if (!into) return;
  const forecast = await send("merge", id, { ...into, dry_run: true });
  if (forecast.done) return notDone(`Nothing was merged: ${id} already is ${forecast.into_user_id}.`);
  const moving = `${count(forecast.events, "event")} and all later ones move to ${forecast.into_user_id}, who has ${forecast.events_there}.`;
  const asked = await ask(
    `Merge ${id} into ${forecast.into_user_id}?`,
    html`<p class="text">${moving}</p>${REASON}`,
    "Merge",
  );
  if (!asked) return;
  const merged = await send("merge", id, { ...into, reason: asked.reason || null });
  return done(`${id} is merged into ${merged.into_user_id}; ${count(merged.events, "event")} moved.`);
}

async function erase(id) {
  const { user_ids, events } = await get("users/-/erasure", { user_id: id }, 60);
  const body = html`
    ${user_ids.length > 1 && html`<p class="warning text">These ids are one person, and all are erased: ${user_ids.join(", ")}.</p>`}
    ${events === 0 && html`<p class="warning">The journal has no event of this user. Check the id.</p>`}
    <p>Their ${count(events, "event")}, their rows and their messages are removed for good, and their later events are dropped.</p>
    <label>Type erase to confirm<input name="word" pattern="erase" required autocomplete="off" /></label>
  `;
  if (!(await ask(`Erase ${id}?`, body, "Erase"))) return;
  const { warnings = [], pending, ...removed } = await send("erase", id);
  const counts = pairs(removed).replaceAll("_", " ");
  const outcome = pending ? `Not erased yet: ${pending.join("; ")}. Removed so far: ${counts}` : `Erased ${counts}`;
  return (pending || warnings.length ? notDone : done)([outcome, ...warnings].join(". Note: "));
}

async function replay(user_id) {
  const { ok, projectors } = await post("replay", { user_id });
  const outcomes = Object.entries(projectors).map(
    ([name, one]) => `${name} ${one.outcome}${one.error ? `: ${one.error}` : ""}`,
  );
  return (ok ? done : notDone)(`${outcomes.join("; ")}.`);
}

function Freshness({ id }) {
  const { data, error } = useLoad(id, () => get("users/-/freshness", { user_id: id }));
  if (error) return html`<p class="warning wide text" role="status">These figures may be stale: ${error.message}.</p>`;
  const why = data?.holdups.length > 0 && `These figures are stale: ${data.holdups.join(". ")}.`;
  return html`
    ${data && data.user_id !== id && html`<p class="warning wide">This user was merged into <${LearnerLink} id=${data.user_id} />.</p>`}
    ${why && html`<p class="warning wide text" role="status"><${Sentence}>${why}<//></p>`}
  `;
}

function Rows({ id }) {
  const state = useLoad([], () => get("tables"), 60);
  function rows({ items }) {
    const names = items.filter((one) => one.owner === "user_id").map((one) => one.name);
    if (!names.length) return html`<${Empty}>No table has rows of users.<//>`;
    return html`
      <${Filters} fields=${{ table: ["Table or view", Object.fromEntries(names.map((name) => [name, name]))] }} submit="Show" />
      <${PagedList} path="tables/${encodeURIComponent(place().query.table ?? names[0])}" query=${{ user_id: id }} start="cursor" noun="rows" empty="No rows." />
    `;
  }
  return html`<${Card} title="Rows"><${Loaded} state=${state}>${rows}<//><//>`;
}

const TABS = {
  "": ["Progress", Progress],
  history: ["History", History],
  past: ["Earlier state", Past],
  rows: ["Rows", Rows],
  messages: ["Messages", Messages],
};

export function Learner({ id }) {
  const [mayRead, mayOperate] = [useScope("read"), useScope("operate")];
  const tabs = Object.entries(TABS).filter(([name]) => (name === "messages" ? mayOperate : mayRead));
  const [current, [, Tab] = []] = tabs.find(([name]) => name === place().query.tab) ?? tabs[0] ?? [];
  const tab = ([name, [label]]) =>
    html`<a href=${link("learners", id, { tab: name })} aria-current=${name === current ? "page" : null}>${label}</a>`;
  const actions = html`
    <${Action} label="Export" about=${id} scope="read" run=${() => download(id)} />
    <${Action} label="Replay" about=${id} run=${() => replay(id)} />
    <${Action} label="Merge" about=${id} run=${() => merge(id)} />
    <${Action} label="Erase" about=${id} scope="erase" run=${() => erase(id)} />
  `;
  return html`
    <${Title} actions=${actions}>${id}<//>
    ${mayRead && html`<${Freshness} id=${id} />`}
    <nav class="tabs wide" aria-label="The learner">${tabs.map(tab)}</nav>
    ${Tab && html`<${Tab} id=${id} />`}
  `;
}
