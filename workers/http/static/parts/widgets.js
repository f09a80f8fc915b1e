// The parts that several screens are made of.

import { change, link, place } from "./place.js";
import { html } from "./preact.js";
import { value } from "./words.js";

export const TONES = { healthy: "good", degraded: "warn", unhealthy: "bad" };
const USER = "user:";

/** The server's messages quote commands in backticks. */
export const Sentence = ({ children }) =>
  String(children)
    .split("`")
    .map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

export const Empty = ({ children }) => html`<p class="empty text"><${Sentence}>${children}<//></p>`;
export const Pill = ({ tone, children }) => html`<span class="pill ${tone}">${children}</span>`;
export const Text = ({ children }) => html`<bdi class="text">${children}</bdi>`;
export const Code = ({ title, children }) => html`<h3>${title}</h3><pre tabindex="0">${children}</pre>`;

export const Card = ({ title, about, actions, span = "wide", children }) => html`
  <section class="card ${span}" aria-label=${title}>
    <header><h2>${title}</h2>${about && html`<span>${about}</span>`}<div class="actions">${actions}</div></header>
    ${children}
  </section>
`;

export const Title = ({ about, actions, children }) => html`
  <header class="title wide">
    <div><h1 class="text" tabindex="-1"><bdi>${children}</bdi></h1>${about && html`<p class="muted text">${about}</p>`}</div>
    <div class="actions">${actions}</div>
  </header>
`;

export const Figure = ({ label, unit, tone = "", href, children }) => html`
  <div class="card">
    <dt>${href ? html`<a href=${href}>${label}</a>` : label}</dt>
    <dd class=${tone}>${children}${unit && html`<small>${unit}</small>`}</dd>
  </div>
`;

export const Facts = ({ of }) => html`
  <dl class="facts">${Object.entries(of).map(([name, fact]) => html`<dt>${name}</dt><dd class="text">${fact}</dd>`)}</dl>
`;

export const LearnerLink = ({ id }) => html`<a class="text" href=${link("learners", id)}><bdi>${id}</bdi></a>`;
export const EventLink = ({ id, position }) =>
  html`<a class="text" href=${link("events", id, { position })}><bdi>${id}</bdi></a>`;

export function KeyLink({ of }) {
  if (of?.startsWith(USER)) return html`<${LearnerLink} id=${of.slice(USER.length)} />`;
  return of ? html`<a class="text" href=${link("events", "", { ordering_key: of })}><bdi>${of}</bdi></a>` : "–";
}

/** `columns` maps each heading to a function of the row. A heading that starts with # is over numbers. */
export function Table({ columns, rows, identity = (_, index) => index }) {
  const cells = Object.entries(columns).map(([name, cell]) => ({
    name: name.replace(/^#/, ""),
    kind: name.startsWith("#") ? "number" : name === "Actions" ? "controls" : "",
    cell,
  }));
  const row = (one, index) => html`
    <tr key=${identity(one, index)}>
      ${cells.map(({ name, kind, cell }) => html`<td class=${kind} data-label=${name}><div>${cell(one)}</div></td>`)}
    </tr>
  `;
  return html`
    <div class="scroll" tabindex="0">
      <table>
        <thead><tr>${cells.map(({ name, kind }) => html`<th scope="col" class=${kind}><span>${name}</span></th>`)}</tr></thead>
        <tbody>${rows.map(row)}</tbody>
      </table>
    </div>
  `;
}

export const columnsOf = (row) =>
  Object.fromEntries(
    Object.keys(row).map((name) => [name, (one) => html`<bdi class="value">${value(one[name])}</bdi>`]),
  );

/** A form whose values are the address's parameters. A field is a label, or a label with its choices. */
export function Filters({ fields, submit = "Search" }) {
  const { query } = place();
  const onSubmit = (event) => {
    event.preventDefault();
    const pages = Object.keys(query).flatMap((name) => (name.endsWith("page") ? [[name, null]] : []));
    change(Object.fromEntries([...new FormData(event.currentTarget), ...pages]));
  };
  const field = ([name, about]) => {
    const [label, choices] = Array.isArray(about) ? about : [about];
    const options = Object.entries(choices ?? {}).map(
      ([choice, text]) => html`<option value=${choice} defaultSelected=${choice === query[name]}>${text}</option>`,
    );
    const input = html`<input name=${name} defaultValue=${query[name] ?? ""} autocomplete="off" spellcheck=${false} />`;
    return html`<label key=${`${name} ${query[name]}`}>${label}${choices ? html`<select name=${name}>${options}</select>` : input}</label>`;
  };
  return html`<form class="filters" onSubmit=${onSubmit}>${Object.entries(fields).map(field)}<button>${submit}</button></form>`;
}

/** The values that the address has for these fields. */
export const chosen = (fields) => Object.fromEntries(Object.entries(place().query).filter(([name]) => name in fields));
