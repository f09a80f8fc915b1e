// Any table, view or rollup. The URL's parameter `where` holds the filters, in the API's own syntax.

import { get } from "../parts/api.js";
import { Filters, filterValues, parseTyped } from "../parts/filters.js";
import { isLimited, useGrant } from "../parts/grant.js";
import { PagedList } from "../parts/list.js";
import { Loaded, useLoad } from "../parts/load.js";
import { change, place } from "../parts/place.js";
import { html, useState } from "../parts/preact.js";
import { Card, Empty, Id, LearnerLink, Link, Table, Text, Title } from "../parts/widgets.js";
import { value } from "../parts/words.js";
import { Staleness } from "./map.js";

const COMPARISONS = { eq: "is", gt: "is over", gte: "is at least", lt: "is under", lte: "is at most" };
const NULLS = { true: "is null", false: "is not null" };
const NUMBERS = ["bigint", "integer", "smallint", "numeric", "double precision", "real"];
const SEARCH = { search: "Name or column contains" };
const LONG = 60;

const useTables = (as_group) => useLoad([as_group], () => get("tables", { as_group }), 60);
const options = (choices) => Object.entries(choices).map(([one, text]) => html`<option value=${one}>${text}</option>`);
const setFilters = (filters) => change({ where: String(new URLSearchParams(filters)), page: null });
const setOrder = (order) => change({ order, page: null });

function parseFilterName(name) {
  const [, column = name, comparison = "eq"] = name.match(/^(.*)\.(eq|gte?|lte?|null)$/s) ?? [];
  return [column, comparison];
}

/** Reads them from the URL, and drops any that name another table's columns. */
function filtersAndOrder({ columns }) {
  const { where, order = "" } = place().query;
  const has = (name) => columns.some((one) => one.name === name);
  const filters = [...new URLSearchParams(where)].filter(([name]) => has(parseFilterName(name)[0]));
  return { filters, order: order.split(",").every((part) => has(part.replace(/^-/, ""))) ? order : "" };
}

/** A column can equal any of several values. Any other comparison replaces the previous one of its kind. */
function addFilter(filters, form) {
  const { column, comparison, typed = "" } = Object.fromEntries(new FormData(form));
  const [name, text] =
    comparison in NULLS ? [`${column}.null`, comparison] : [`${column}.${comparison}`, parseTyped(column, typed)];
  const others = filters.filter((one) => one[0] !== name || (comparison === "eq" && one[1] !== text));
  setFilters([...others, [name, text]]);
}

function Controls({ columns, filters, order }) {
  const [comparison, setComparison] = useState("eq");
  const names = columns.filter((one) => one.comparable).map((one) => one.name);
  const orders = names.flatMap((name) => [
    [name, `${name}, ascending`],
    [`-${name}`, `${name}, descending`],
  ]);
  function onSubmit(event) {
    event.preventDefault();
    addFilter(filters, event.currentTarget);
    event.currentTarget.elements.typed.value = "";
  }
  return html`
    <form class="filters" onSubmit=${onSubmit}>
      <label>Column<select name="column">${names.map((name) => html`<option value=${name}>${name}</option>`)}</select></label>
      <label>Comparison<select name="comparison" onChange=${(event) => setComparison(event.target.value)}>${options({ ...COMPARISONS, ...NULLS })}</select></label>
      <label>Value<input name="typed" disabled=${comparison in NULLS} autocomplete="off" spellcheck=${false} /></label>
      <button>Add filter</button>
      <label class="order">Order<select value=${order} onChange=${(event) => setOrder(event.target.value)}>
        ${options({ "": "The usual", [order]: order || "The usual", ...Object.fromEntries(orders) })}
      </select></label>
    </form>
  `;
}

function Chips({ filters }) {
  function chip(filter) {
    const [[column, comparison], text] = [parseFilterName(filter[0]), filter[1]];
    const words = `${column} ${comparison === "null" ? NULLS[text] : `${COMPARISONS[comparison]} ${text || '""'}`}`;
    function remove(event) {
      event.target.closest(".rows").querySelector("select").focus();
      setFilters(filters.filter((one) => one !== filter));
    }
    return html`<li><${Id}>${words}<//><button type="button" class="quiet" aria-label="Remove the filter ${words}" onClick=${remove}>✕</button></li>`;
  }
  return filters.length > 0 && html`<ul class="chips" aria-label="Filters">${filters.map(chip)}</ul>`;
}

/** A shared table names users whose pages a limited token cannot open, so those ids get no link. */
function linksToLearner(grant, relation, column, id) {
  if (!isLimited(grant)) return /(^|_)user_id$/.test(column);
  return column === "user_id" && (id === grant.user_id || !relation.shared);
}

function Cell({ relation, column, of }) {
  const [grant, text] = [useGrant(), value(of)];
  if (of === null || of === "") return html`<i class="muted">${of === null ? text : "empty"}</i>`;
  if (linksToLearner(grant, relation, column.name, of)) return html`<${LearnerLink} id=${text} />`;
  if (text.length <= LONG) return html`<${Id}>${text}<//>`;
  const whole = typeof of === "object" ? JSON.stringify(of, null, 2) : text;
  return html`<details><summary><bdi class="id">${text.slice(0, LONG)}…</bdi></summary><pre tabindex="0">${whole}</pre></details>`;
}

function Grid({ relation, columns, order, rows }) {
  const classOf = ({ sql_type }) => (NUMBERS.includes(sql_type) ? "number" : "");
  function heading(column) {
    const { name, comparable } = column;
    const sort = { [name]: "ascending", [`-${name}`]: "descending" }[order.split(",")[0]];
    const button = html`<button type="button" class="quiet" onClick=${() => setOrder(sort === "ascending" ? `-${name}` : name)}>${name}</button>`;
    return html`<th scope="col" class=${classOf(column)} aria-sort=${sort}>${comparable ? button : name}</th>`;
  }
  const cell = (row, column) => html`
    <td class=${classOf(column)} data-label=${column.name}><div><${Cell} relation=${relation} column=${column} of=${row[column.name]} /></div></td>
  `;
  return html`
    <div class="scroll grid" tabindex="0">
      <table>
        <thead><tr>${columns.map(heading)}</tr></thead>
        <tbody>${rows.map((row) => html`<tr>${columns.map((column) => cell(row, column))}</tr>`)}</tbody>
      </table>
    </div>
  `;
}

function Rows({ relation, fixed }) {
  const unfixed = relation.columns.filter(({ name }) => !Object.hasOwn(fixed, name));
  const columns = unfixed.length ? unfixed : relation.columns;
  const { filters, order } = filtersAndOrder(relation);
  const byName = Map.groupBy(filters, ([name]) => parseFilterName(name).join("."));
  const where = Object.fromEntries([...byName].map(([name, own]) => [name, own.map(([, text]) => text)]));
  return html`
    <div class="rows">
      <${Controls} columns=${columns} filters=${filters} order=${order} /><${Chips} filters=${filters} />
      <${PagedList} path="tables/${encodeURIComponent(relation.name)}" query=${{ ...where, order, ...fixed }}
        start="cursor" exact seconds=${10} noun="rows" empty=${filters.length ? "No row matches." : "No rows."}
        table=${(rows) => html`<${Grid} relation=${relation} columns=${columns} order=${order} rows=${rows} />`} />
    </div>
  `;
}

function WithRelation({ name, as_group, children }) {
  function found({ items }) {
    const relation = items.find((one) => one.name === name);
    const reader = as_group ?? "this token";
    return relation ? children(relation) : html`<${Empty}>${`There is no table ${name} that ${reader} reads.`}<//>`;
  }
  return html`<${Loaded} state=${useTables(as_group)}>${found}<//>`;
}

/** `fixed` has filters that the user cannot remove, such as `{ user_id }`. Their columns are left out. */
export const TableRows = ({ name, fixed = {} }) =>
  html`<${WithRelation} name=${name}>${(relation) => html`<${Rows} key=${name} relation=${relation} fixed=${fixed} />`}<//>`;

const kindOf = ({ kind, derived, shared }) => `${derived ? "derived " : ""}${kind}${shared ? ", shared" : ""}`;

function Columns({ of }) {
  const columns = {
    Column: ({ name }) => html`<${Id}>${name}<//>`,
    Type: (one) => `${one.sql_type}${one.nullable ? " or null" : ""}`,
    Key: ({ name }) => of.key.includes(name) && `part ${of.key.indexOf(name) + 1} of ${of.key.length}`,
  };
  const about = `${kindOf(of)}, ${of.key.length ? `with the key ${of.key.join(", ")}` : "with no key"}`;
  return html`<${Card} title="Columns" about=${about}><${Table} columns=${columns} rows=${of.columns} /><//>`;
}

function TableDetails({ name }) {
  const { as_group } = place().query;
  const about = as_group && html`What <${Link} to="groups" id=${as_group}><${Id}>${as_group}<//><//> reads of it.`;
  const cards = (relation) => html`
    <div class="page">
      <${Card} title="Rows"><${Rows} relation=${relation} fixed=${{ as_group }} /><//>
      <${Columns} of=${relation} />
    </div>
  `;
  return html`
    <${Title} about=${about} actions=${html`<${Link} to="tables">All tables<//>`}>${name}<//>
    <${Staleness} name=${name} />
    <div class="wide"><${WithRelation} name=${name} as_group=${as_group}>${cards}<//></div>
  `;
}

/** The tables that the token reads, or that one group does. */
export function TableList({ as_group, search = "" }) {
  const columns = {
    Name: ({ name }) => html`<${Link} to="tables" id=${name} query=${{ as_group }}><${Id}>${name}<//><//>`,
    Kind: (one) => html`<span class="name">${kindOf(one)}</span>`,
    Key: ({ key }) => key.length > 0 && html`<${Text}>${key.join(", ")}<//>`,
    "#Columns": (one) => one.columns.length,
  };
  function list({ items }) {
    const matches = ({ name }) => name.toLowerCase().includes(search.toLowerCase());
    const rows = items.filter((one) => [one, ...one.columns].some(matches));
    if (rows.length) return html`<${Table} columns=${columns} rows=${rows} identity=${(one) => one.name} />`;
    return html`<${Empty}>${items.length ? "No table matches." : "There is none to read."}<//>`;
  }
  return html`<${Loaded} state=${useTables(as_group)}>${list}<//>`;
}

export function Tables({ id }) {
  if (id) return html`<${TableDetails} name=${id} />`;
  return html`
    <${Title} about="The tables, views and rollups that your token reads.">Tables<//>
    <div class="card wide"><${Filters} fields=${SEARCH} /><${TableList} ...${filterValues(SEARCH)} /></div>
  `;
}
