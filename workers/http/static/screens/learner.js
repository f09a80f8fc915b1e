// One learner: the state of the id, whether their rows are up to date, and the tabs that the token can read.

import { get } from "../parts/api.js";
import { Filters } from "../parts/filters.js";
import { coversUser, useGrant } from "../parts/grant.js";
import { Loaded, useLoad } from "../parts/load.js";
import { link, place } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, Empty, Id, LearnerLink, Link, Sentence, Title } from "../parts/widgets.js";
import { time } from "../parts/words.js";
import { History } from "./history.js";
import { LearnerAction } from "./learner-actions.js";
import { Past } from "./past.js";
import { Progress } from "./progress.js";
import { Messages } from "./reactions.js";
import { TableRows } from "./tables.js";

const OFFERED = {
  known: ["Export", "Replay", "Merge", "Erase"],
  merged: ["Export", "Replay", "Unmerge", "Erase"],
  waiting: ["Export", "Erase"],
  erasing: ["Check erasure"],
  erased: ["Readmit"],
  unknown: [],
};
const ABSENT = {
  waiting: "This learner has no events yet. Only rejected messages or entries of the inbox name them.",
  erasing: "This learner is being erased. Their events are dropped, but something still holds their data.",
  erased: "This learner was erased. Nothing of theirs is kept, and their events are dropped.",
  unknown: "There is no such learner.",
};

function Absent({ user_id, state, accepted_since, near }) {
  const returned =
    accepted_since &&
    state === "unknown" &&
    `This learner was erased. Events from ${time(accepted_since)} on are accepted, and none has come.`;
  const rejected = html`<p><${Link} to="rejected" query=${{ user_id }} optional>Their rejected messages<//></p>`;
  const asKey = html`<p><${Link} to="events" query=${{ ordering_key: user_id }} optional>Events of the key <${Id}>${user_id}<//><//></p>`;
  return html`
    <div class="card wide empty" role="status">
      <p>${returned || ABSENT[state]}${user_id !== user_id.trim() && " The id has a space at its start or end."}</p>
      ${near.map((id) => html`<p>Did you mean <${LearnerLink} id=${id} />?</p>`)}
      ${state === "waiting" && rejected}${state === "unknown" && /^\w+:./.test(user_id) && asKey}
    </div>
  `;
}

function Merges({ state, into_user_id, merged_user_ids }) {
  if (state === "merged")
    return html`<p class="warning wide">This user was merged into <${LearnerLink} id=${into_user_id} />, whose figures these are.</p>`;
  const guests = merged_user_ids.slice(0, 20).map((id, index) => html`${index > 0 && ", "}<${LearnerLink} id=${id} />`);
  const more = merged_user_ids.length - guests.length;
  return (
    guests.length > 0 &&
    html`<p class="wide muted">Merged into this user: ${guests}${more > 0 && ` and ${more} more`}</p>`
  );
}

function Freshness({ id }) {
  const { data, error } = useLoad(id, () => get("users/-/freshness", { user_id: id }));
  if (error?.status === 403) return; // A group's token that is limited to some tables may not read this.
  if (error) return html`<p class="warning wide text" role="status">These figures may be stale: ${error.message}.</p>`;
  const why = data?.holdups.length > 0 && `Some of this learner's tables are behind: ${data.holdups.join(". ")}.`;
  const letters =
    /dlq/.test(why) && html` <${Link} to="dead-letters" query=${{ user_id: id }} optional>Their dead letters<//>`;
  return why && html`<p class="warning wide text" role="status"><${Sentence}>${why}<//>${letters}</p>`;
}

function Rows({ id, tables }) {
  const names = tables.filter((one) => one.owner === "user_id").map((one) => one.name);
  if (!names.length) return html`<${Card} title="Rows"><${Empty}>No table has rows of users.<//><//>`;
  return html`
    <${Card} title="Rows">
      <${Filters} fields=${{ table: ["Table or view", Object.fromEntries(names.map((name) => [name, name]))] }} submit="Show" />
      <${TableRows} name=${place().query.table ?? names[0]} fixed=${{ user_id: id }} />
    <//>
  `;
}

const PROGRESS_TABLES = ["user_progress_view", "learning_stats_daily", "review_calendar_view"];

function Tabs({ id, tables }) {
  const grant = useGrant();
  const [reads, names] = [grant.scopes.includes("read"), tables.map((one) => one.name)];
  const tabs = [
    PROGRESS_TABLES.every((name) => names.includes(name)) && ["", "Progress", Progress],
    reads && coversUser(grant, id) && ["history", "History", History],
    reads && coversUser(grant, id) && ["past", "Earlier state", Past],
    reads && ["rows", "Rows", Rows],
    grant.scopes.includes("operate") && ["messages", "Messages", Messages],
  ].filter(Boolean);
  const [current, , Tab] = tabs.find(([name]) => name === place().query.tab) ?? tabs[0] ?? [];
  const tab = ([name, label]) =>
    html`<a href=${link("learners", id, { tab: name })} aria-current=${name === current ? "page" : null}>${label}</a>`;
  return html`
    ${reads && html`<${Freshness} id=${id} />`}
    ${Tab && html`<nav class="tabs wide" aria-label="The learner">${tabs.map(tab)}</nav><${Tab} id=${id} tables=${tables} />`}
  `;
}

/** The tables that the token reads for this user. Groups of one kind read the same tables, so one request serves. */
async function tablesOf(grant, id) {
  if (!grant.scopes.includes("read")) return [];
  const kinds = coversUser(grant, id) ? [[]] : [...Map.groupBy(grant.groups, (claim) => claim.split(":")[0]).values()];
  const lists = await Promise.all(kinds.map(([as_group]) => get("tables", { as_group })));
  return lists.flatMap(({ items }) => items);
}

/** A group's token reads only its members' rows, so it gets no `standing` and is offered no actions. */
async function read(grant, id, last) {
  const tables = last?.tables ?? (await tablesOf(grant, id));
  return { tables, standing: coversUser(grant, id) ? await get("users/-/standing", { user_id: id }) : null };
}

export function Learner({ id }) {
  const grant = useGrant();
  const state = useLoad(id, (last) => read(grant, id, last));
  const offered = OFFERED[state.data?.standing?.state] ?? [];
  const actions = offered.map((label) => html`<${LearnerAction} key=${label} label=${label} id=${id} />`);
  const page = ({ standing, tables }) => html`
    <div class="page">
      ${standing && html`<${Merges} ...${standing} />`}
      ${standing && standing.state in ABSENT ? html`<${Absent} ...${standing} />` : html`<${Tabs} id=${id} tables=${tables} />`}
    </div>
  `;
  return html`<${Title} actions=${actions}>${id}<//><div class="wide"><${Loaded} state=${state}>${page}<//></div>`;
}
