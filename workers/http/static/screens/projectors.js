// Each projector and derived table with its rebuilds, and what can be done to it.

import { Action } from "../parts/action.js";
import { post, request } from "../parts/api.js";
import { series } from "../parts/plot.js";
import { html } from "../parts/preact.js";
import { Card, Empty, Pill, Table, TONES } from "../parts/widgets.js";
import { count, duration, number, time } from "../parts/words.js";
import { deadLettersLink } from "./dead-letters.js";

export const endedBadly = ({ state, keys_failed }) => state !== "running" && (state !== "done" || keys_failed > 0);

export function outcomeOf({ state, chunks, chunks_done, keys, keys_failed, rows_changed }) {
  const ended = { done: "finished", failed: "failed", cancelled: "was cancelled" }[state];
  const left =
    chunks === null
      ? " before it began"
      : chunks > chunks_done
        ? ` with ${chunks - chunks_done} of ${count(chunks, "chunk")} undone`
        : "";
  return `${ended}${left}: ${count(keys, "key")}, ${number(keys_failed)} failed, ${count(rows_changed, "row")} changed`;
}

const runningRebuild = async (name) => (await request("GET", "rebuilds")).items.find((one) => one.projector === name);

async function rebuild(name, how, page) {
  const running = await runningRebuild(name);
  const words = running
    ? `It has done ${running.chunks_done} of ${running.chunks ?? "its"} chunks. A new one cancels it and starts from the beginning.`
    : `${how}. Readers keep their rows, and new events keep flowing.`;
  const title = running ? `A rebuild of ${name} is running. Start again?` : `Rebuild ${name}?`;
  if (!(await page.ask(title, html`<p>${words}</p>`, running ? "Start again" : "Rebuild"))) return;
  const now = await runningRebuild(name);
  if (now && now.id !== running?.id) return rebuild(name, how, page); // Another began while the dialog was open.
  return post("rebuilds", { projectors: [name] });
}

const Rebuild = ({ name, how }) =>
  html`<${Action} label="Rebuild" about=${name} run=${(page) => rebuild(name, how, page)} />`;

const cancel = ({ id, projector }) => post("rebuilds/cancel", { projectors: [projector], id });

/** The Pause or Resume button of a projector, a derived table or a reaction. */
export function Pause({ path, name, state }) {
  const [label, verb] = state.startsWith("paused") ? ["Resume", "resume"] : ["Pause", "pause"];
  return html`<${Action} label=${label} about=${name} run=${() => post(`${path}/${name}/${verb}`)} />`;
}

const Lanes = ({ name, lanes }) => {
  async function run({ ask }) {
    const field = html`<label>Lanes<input name="lanes" type="number" min="1" max="1024" defaultValue=${lanes} required /></label>`;
    const asked = await ask(`How many workers may fold ${name} at once?`, field, "Change");
    return asked && post(`projectors/${name}/lanes`, { lanes: Number(asked.lanes) });
  }
  return html`<${Action} label="Lanes" about="of ${name}" run=${run} />`;
};

function Rebuilding({ of }) {
  const { projector, chunks, chunks_done, seconds_left } = of;
  const left = seconds_left === null ? "" : `, about ${duration(seconds_left)} left`;
  return html`
    <div class="detail">
      <progress max=${chunks || 1} value=${chunks_done} aria-label="Rebuild of ${projector}" />
      ${chunks ? `${chunks_done} of ${count(chunks, "chunk")}${left}` : "waiting for a worker to plan it"}
      <${Action} label="Cancel" about="the rebuild of ${projector}" run=${() => cancel(of)} />
    </div>
  `;
}

function State({ of }) {
  if (of.state === "running" && of.served === false) return html`<${Pill} tone="bad">no worker<//>`;
  const tone = { paused: "muted", catching_up: "accent" }[of.state] ?? TONES[of.status];
  return html`<${Pill} tone=${tone}>${of.state.replaceAll("_", " ")}<//>`;
}

function lastRebuild(name, running, latest) {
  if (running.length) return running.map((one) => html`<${Rebuilding} key=${one.id} of=${one} />`);
  const last = latest.find(({ projector, state }) => projector === name && state !== "running");
  return (
    last &&
    html`<span class=${endedBadly(last) ? "bad" : ""}>${outcomeOf(last)}</span><small>began ${time(last.started_at)}</small>`
  );
}

export function DerivedTables({ status, rebuilds }) {
  const rows = Object.values(status.derived ?? {});
  const running = (name) => rebuilds.filter(({ projector, state }) => projector === name && state === "running");
  const tones = { running: TONES.healthy, filling: "accent", paused: "muted" };
  const columns = {
    Table: (one) => html`<b class="name">${one.name}</b><small>v${one.version} · from ${one.source}</small>`,
    State: (one) => html`<${Pill} tone=${tones[one.state] ?? "bad"}>${one.state.replaceAll("_", " ")}<//>`,
    "#Waiting": (one) => number(one.waiting),
    "#Lag": (one) => duration(one.oldest_seconds),
    "#Failed": ({ name, dead_letters }) => deadLettersLink(name, dead_letters),
    "Last rebuild": (one) => lastRebuild(one.name, running(one.name), rebuilds),
    Actions: (one) =>
      !one.state.startsWith("not_") &&
      html`
      <div class="actions">
        <${Rebuild} name=${one.name} how="Every row is recomputed" />
        <${Pause} path="projectors" ...${one} />
      </div>
    `,
  };
  return (
    rows.length > 0 &&
    html`<${Card} title="Derived tables"><${Table} columns=${columns} rows=${rows} identity=${(one) => one.name} /><//>`
  );
}

export function Projectors({ status, rates, rebuilds }) {
  const rows = Object.values(status.projectors);
  const columns = {
    Projector: (one) => html`
      <b class="name ${series(rows.indexOf(one))}"><i class="dot" />${one.name}</b>
      <small>v${one.version} · ${one.kind === "inline" ? "inline" : count(one.lanes, "lane")}</small>
    `,
    State: (one) => html`<${State} of=${one} />`,
    "#Events/s": (one) => number(rates[one.name]),
    "#Pending": (one) => (one.pending_exact ? "" : "~") + number(one.pending_events),
    "#Lag": (one) => duration(one.lag_seconds),
    "#Parked": (one) => deadLettersLink(one.name, one.parked),
    "Last rebuild": (one) => lastRebuild(one.name, one.rebuilds, rebuilds),
    Actions: (one) => html`
      <div class="actions">
        ${one.kind !== "inline" && html`<${Lanes} ...${one} />`}
        ${one.keeps_rows && html`<${Rebuild} name=${one.name} how="Every key is refolded from the journal" />`}
        <${Pause} path="projectors" ...${one} />
      </div>
    `,
  };
  const table = html`<${Table} columns=${columns} rows=${rows} identity=${(one) => one.name} />`;
  return html`<${Card} title="Projectors">${status.position === null ? html`<${Empty}>Unknown while the database cannot be read.<//>` : table}<//>`;
}
