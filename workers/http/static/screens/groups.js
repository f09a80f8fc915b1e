// Classes, schools and other groups. The screen first asks what the token may read, and requests only that.

import { get } from "../parts/api.js";
import { Filters, filterValues } from "../parts/filters.js";
import { isLimited, useGrant } from "../parts/grant.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { link, place } from "../parts/place.js";
import { html } from "../parts/preact.js";
import { Card, Empty, Id, LearnerLink, Link, Pill, Title } from "../parts/widgets.js";
import { count, number, percent, time } from "../parts/words.js";
import { Staleness } from "./map.js";
import { TableList } from "./tables.js";

const SEARCH = { search: "Id contains" };
const SECONDS = 15; // Polled slowly, because each load may count a whole school's members.

const GROUP = {
  Group: ({ group, id }) => html`<${Link} to="groups" id=${group}><${Id}>${id}<//><//>`,
  "#Members": (one) => number(one.members),
};

const MEMBER = {
  Member: (one) =>
    html`<${LearnerLink} id=${one.user_id} /> ${one.withheld && html`<${Pill} tone="warn">may have left<//>`}`,
};
const ofProgress = (cell) => (one) => (one.progress ? cell(one.progress) : "–");
const PROGRESS = {
  "#Streak": ofProgress((one) => count(one.current_streak, "day")),
  "#Due today": ofProgress((one) => number(one.items_due_today)),
  "#Overdue": ofProgress((one) => number(one.items_overdue)),
  "#Items learned": ofProgress((one) => number(one.total_items_learned)),
  "#Recall rate": ofProgress((one) => (one.total_reviews ? percent(one.average_recall_rate) : "–")),
  "#Last activity": ofProgress((one) => html`<time>${time(one.last_activity)}</time>`),
};

const EmptyCard = ({ children }) => html`<div class="card"><${Empty}>${children}<//></div>`;

function GroupList({ kinds }) {
  const current = kinds.find(({ name }) => name === place().query.kind) ?? kinds[0];
  const tab = ({ name }) =>
    html`<a href=${link("groups", "", { kind: name })} aria-current=${name === current.name ? "page" : null}>${name}</a>`;
  if (!current) return html`<${EmptyCard}>No group is declared. docs/how-to/groups.md says how to declare one.<//>`;
  const query = { kind: current.name, ...filterValues(SEARCH) };
  return html`
    <div class="page">
      <nav class="tabs wide" aria-label="Kinds of group">${kinds.map(tab)}</nav>
      <${Card} title=${current.name} about="by the column ${current.by} of ${current.table}" span="half">
        <${Filters} fields=${SEARCH} />
        <${PagedList} path="groups" query=${query} start="cursor" seconds=${SECONDS} noun="groups" columns=${GROUP}
          identity=${(one) => one.group} empty=${query.search ? "No group matches." : "None has a member yet."} />
      <//>
    </div>
  `;
}

function Members({ claim, kind }) {
  const query = { group: claim, ...filterValues(SEARCH) };
  if (!kind.reads_members)
    return html`<${Empty}>Your token reads only the tables below, and not who the members are.<//>`;
  return html`
    <${Filters} fields=${SEARCH} />
    <${PagedList} path="groups/members" query=${query} size=${40} seconds=${SECONDS} noun="members"
      columns=${kind.reads_progress ? { ...MEMBER, ...PROGRESS } : MEMBER} identity=${(one) => one.user_id}
      empty=${query.search ? "No member matches." : "It has no members to show."} />
  `;
}

function GroupDetails({ claim, kinds }) {
  const [grant, kind] = [useGrant(), kinds.find(({ name }) => claim.startsWith(`${name}:`))];
  if (isLimited(grant) && !grant.groups.includes(claim))
    return html`<${EmptyCard}>Your token is not for this group.<//>`;
  if (!kind)
    return html`<${EmptyCard}>No such kind of group is declared. Write a kind and an id, such as class:c1.<//>`;
  return html`
    <div class="page">
      <${Staleness} name=${kind.reads_progress ? "user_progress_view" : kind.table} />
      <${Card} title="Members"><${Members} claim=${claim} kind=${kind} /><//>
      <${Card} title="Tables" about="what a token for this group reads; open one to filter and sort it">
        <${TableList} as_group=${claim} />
      <//>
    </div>
  `;
}

export function Groups({ id }) {
  const state = useLoad([], () => get("groups/kinds"), 60);
  const about = !id && "A token for a group reads the rows of its members.";
  const back = id && html`<${Link} to="groups" query=${{ kind: id.split(":")[0] }}>All groups<//>`;
  return html`
    <${Title} about=${about} actions=${back}>${id || "Groups"}<//>
    <div class="wide"><${Loaded} state=${state}>${({ items }) => html`<${id ? GroupDetails : GroupList} claim=${id} kinds=${items} />`}<//></div>
  `;
}
