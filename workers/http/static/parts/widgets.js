// Components that several screens share.

import { USER } from "./filters.js";
import { mayOpen, useGrant } from "./grant.js";
import { link } from "./place.js";
import { html } from "./preact.js";
import { value } from "./words.js";

export const TONES = { healthy: "good", degraded: "warn", unhealthy: "bad" };

/** A word with a digit, underscore, colon or hyphen may be an id, so it stays on one line if it fits. */
const unbroken = (text) =>
  String(text)
    .split(/(\s+)/)
    .map((word) =>
      /[\d_:-]./.test(word) ? html`<span class=${word.length > 24 ? "long-word" : "word"}>${word}</span>` : word,
    );

/** The server's messages quote commands in backticks. */
export const Sentence = ({ children }) =>
  String(children)
    .split("`")
    .map((part, index) => (index % 2 ? html`<code>${unbroken(part)}</code>` : unbroken(part)));

export const Empty = ({ children }) => html`<p class="empty text"><${Sentence}>${children}<//></p>`;
export const Pill = ({ tone, children }) => html`<span class="pill ${tone}">${children}</span>`;
export const Text = ({ children }) =>
  html`<bdi class="text">${unbroken(
    [children]
      .flat()
      .filter((one) => one !== false)
      .join(""),
  )}</bdi>`;
/** An id never breaks across lines. A long id ends in an ellipsis, and an id with outer spaces is quoted. */
export const Id = ({ children }) =>
  html`<bdi class="id" title=${children}>${/^\s|\s$/.test(children) ? html`<q>${children}</q>` : children}</bdi>`;
export const Code = ({ title, children }) => html`<h3>${title}</h3><pre tabindex="0">${children}</pre>`;

export const Card = ({ title, about, actions, span = "wide", children }) => html`
  <section class="card ${span}" aria-label=${title}>
    <header><h2>${title}</h2>${about && html`<span>${about}</span>`}<div class="actions">${actions}</div></header>
    ${children}
  </section>
`;

export const Title = ({ about, actions, children }) => html`
  <header class="title wide">
    <div><h1 tabindex="-1"><${Id}>${children}<//></h1>${about && html`<p class="muted text">${about}</p>`}</div>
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

/** Explains the states that appear in a list. */
export function StateMeanings({ meanings, shown }) {
  const used = Object.entries(meanings).filter(([state]) => shown.includes(state));
  const facts = Object.fromEntries(used.map(([state, meaning]) => [state, html`<${Sentence}>${meaning}<//>`]));
  return used.length > 0 && html`<div class="explained"><${Facts} of=${facts} /></div>`;
}

/** A link to a screen. If the token cannot open the screen, the link is plain text, or is left out if `optional`. */
export const Link = ({ to, id = "", query, optional, children }) =>
  mayOpen(useGrant(), to, id) ? html`<a href=${link(to, id, query)}>${children}</a>` : !optional && children;

export const LearnerLink = ({ id }) => html`<${Link} to="learners" id=${id}><${Id}>${id}<//><//>`;
export const EventLink = ({ id, position }) =>
  html`<${Link} to="events" id=${id} query=${{ position }}><${Id}>${id}<//><//>`;

export function KeyLink({ of }) {
  if (of?.startsWith(USER)) return html`<${LearnerLink} id=${of.slice(USER.length)} />`;
  return of ? html`<${Link} to="events" query=${{ ordering_key: of }}><${Id}>${of}<//><//>` : "–";
}

/** `columns` maps each heading to a function of the row. A heading that starts with # marks a numeric column. */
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
  Object.fromEntries(Object.keys(row).map((name) => [name, (one) => html`<${Id}>${value(one[name])}<//>`]));
