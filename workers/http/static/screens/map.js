// How the tables follow from the events and from each other. Each has one source, so the map is a list of trees.

import { get } from "../parts/api.js";
import { Edges } from "../parts/edges.js";
import { useScope } from "../parts/grant.js";
import { Loaded, useLoad } from "../parts/load.js";
import { html } from "../parts/preact.js";
import { Empty, Id, Link, Pill, Sentence, StateMeanings, Title } from "../parts/widgets.js";
import { count, duration, number } from "../parts/words.js";

const KINDS = { inline: "inline projector", live: "live projector", derived: "derived table" };
const REACTIONS = ["mirror", "notify"];
const TONES = {
  good: ["running"],
  muted: ["idle", "unknown"],
  accent: ["catching_up", "filling", "backfilling", "starting"],
  warn: ["paused", "held_up", "behind", "partly_stuck", "outdated", "drifted"],
};
const MEANINGS = {
  "held up": "Nothing is wrong with it, but it is made from a table that is not up to date. Mend that one.",
  "partly stuck": "Some keys or rows wait behind a failure. Retry or discard their dead letters.",
  drifted: "Verify found rows that differ from what they should be. Repair them on the Verify screen.",
  paused: "Nothing is lost. Resume it on the overview, or a reaction on the Reactions screen.",
  idle: "It runs only while somebody subscribes to it.",
  unknown: "Its state cannot be read now. The overview says why.",
};

const toneOf = ({ state }) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "bad";
const stateOf = ({ state }) => state.replaceAll("_", " ");
const needsAttention = ({ state }) => !["running", "idle", "held_up"].includes(state);
const isTable = ({ kind }) => kind === "derived" || kind === "rollup";
const elementOf = ({ kind, name }) => `${kind}-${name}`;

const TableLink = ({ name }) => html`<${Link} to="tables" id=${name}><${Id}>${name}<//><//>`;
const WaitsFor = ({ names }) => names.length > 0 && html`<p class="warn">waits for ${names.join(", ")}</p>`;

function Name({ of }) {
  if (isTable(of) && of.tables.length) return html`<${TableLink} name=${of.name} />`;
  const name = html`<${Id}>${of.name}<//>`;
  return of.kind === "live" ? name : html`<${Link} to=${REACTIONS.includes(of.kind) ? "reactions" : ""}>${name}<//>`;
}

function Parts({ of }) {
  const table = (name) => html`<li data-gives=${name}><${TableLink} name=${name} /></li>`;
  const isNotShownYet = (name) => name !== of.name && !of.held_by.includes(name);
  const view = ({ name, held_by }) =>
    html`<li><${TableLink} name=${name} /><small>view</small><${WaitsFor} names=${held_by.filter(isNotShownYet)} /></li>`;
  const parts = [...(isTable(of) ? [] : of.tables.map(table)), ...of.views.map(view)];
  return parts.length > 0 && html`<ul class="parts" aria-label="Tables and views of ${of.name}">${parts}</ul>`;
}

function Node({ of }) {
  const { name, kind, source, lookups, waiting, lag_seconds: lag, dead_letters } = of;
  const figures = [lag !== null && `lag ${duration(lag)}`, waiting > 0 && `${number(waiting)} waiting`];
  const dead = html`<${Link} to="dead-letters" query=${{ projector: name }}>${count(dead_letters, "dead letter")}<//>`;
  return html`
    <div id=${elementOf(of)} class="node ${toneOf(of)}" tabindex="-1">
      <h2 data-takes=${source ?? elementOf(of)} data-gives=${isTable(of) ? name : null}><${Name} of=${of} /></h2>
      <p>${KINDS[kind] ?? kind}${source && html` on <${Id}>${source}<//>`}</p>
      ${lookups.map((table) => html`<p class="lookup" data-takes=${table}>looks up <${TableLink} name=${table} /></p>`)}
      <p class="standing"><${Pill} tone=${toneOf(of)}>${stateOf(of)}<//>${figures.map((one) => one && html` <span>${one}</span>`)}</p>
      <${WaitsFor} names=${of.held_by} />
      ${of.causes.map((cause) => html`<p class="cause text"><${Sentence}>${cause}<//></p>`)}
      ${dead_letters > 0 && html`<p>${dead}</p>`}
      <${Parts} of=${of} />
    </div>
  `;
}

function Types({ of }) {
  const type = (name) => html`
    <li data-gives=${elementOf(of)}><${Link} to="events" query=${{ event_type: name }}><${Id}>${name ?? "Every event"}<//><//></li>
  `;
  const types = (of.event_types ?? [null]).map(type);
  return types.length > 0 && html`<ul class="types" aria-label="Events that ${of.name} takes">${types}</ul>`;
}

/** The nodes that read this node's tables, in the order of those tables so that the lines do not cross. */
const followersOf = (node, all) => node.tables.flatMap((table) => all.filter(({ source }) => source === table));
const depthOf = (node, all) => 1 + Math.max(0, ...followersOf(node, all).map((one) => depthOf(one, all)));

function Trees({ nodes, all, label }) {
  const tree = (node) => html`
    <li key=${elementOf(node)}>
      <${Types} of=${node} /><${Node} of=${node} />
      <${Trees} nodes=${followersOf(node, all)} all=${all} label="Made from ${node.name}" />
    </li>
  `;
  return nodes.length > 0 && html`<ul class="trees" aria-label=${label}>${nodes.map(tree)}</ul>`;
}

function Summary({ all }) {
  const flagged = all.filter(needsAttention);
  const held = all.filter(({ state }) => state === "held_up").length;
  const button = (one) => html`
    <button type="button" onClick=${() => document.getElementById(elementOf(one)).focus()}>
      <i class="dot ${toneOf(one)}" />${one.name}: ${stateOf(one)}
    </button>
  `;
  if (!flagged.length) return html`<p class="summary">Everything is running.</p>`;
  if (all.some(({ state }) => state === "unknown"))
    return html`<p class="warning">The states cannot be read now. The overview says why.</p>`;
  return html`<p class="summary">${flagged.map(button)}${held > 0 && `${number(held)} more held up`}</p>`;
}

function diagram({ items: all }) {
  if (!all.length) return html`<${Empty}>No projector is loaded.<//>`;
  const roots = all.filter(({ source }) => !all.some(({ tables }) => tables.includes(source)));
  return html`
    <${Summary} all=${all} />
    <div class="map" tabindex="0" style=${{ "--depth": Math.max(...roots.map((one) => depthOf(one, all))) }}>
      <${Edges}><${Trees} nodes=${roots} all=${all} label="Projectors" /><//>
    </div>
    <${StateMeanings} meanings=${MEANINGS} shown=${all.map(stateOf)} />
  `;
}

/** A warning if the table or view is not up to date. It needs the scope operate. */
export const Staleness = ({ name }) => useScope("operate") && html`<${Warning} name=${name} />`;

function Warning({ name }) {
  const all = useLoad([], () => get("map"), 5).data?.items ?? [];
  const maker = all.find(({ tables }) => tables.includes(name));
  const held = (maker ?? all.flatMap(({ views }) => views).find((one) => one.name === name))?.held_by ?? [];
  const causes = all.filter(
    (one) => one.tables.length && needsAttention(one) && (one === maker || held.includes(one.name)),
  );
  const why = causes.map((one) => `${one.name}: ${stateOf(one)}`).join("; ");
  return (
    why &&
    html`<p class="warning wide" role="status">These rows may be out of date (${why}). <${Link} to="map">The map<//> says more.</p>`
  );
}

export const TableMap = () => html`
  <${Title} about="From events through projectors, derived tables and rollups to reactions. A lag includes that of the inputs.">Map<//>
  <div class="card wide"><${Loaded} state=${useLoad([], () => get("map"), 2)}>${diagram}<//></div>
`;
