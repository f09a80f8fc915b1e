// Voiding, restoring and redacting events: one, or all that a search finds.

import { Action, localOutcome, Warnings } from "../parts/action.js";
import { post } from "../parts/api.js";
import { isLimited, useGrant } from "../parts/grant.js";
import { html } from "../parts/preact.js";
import { Id } from "../parts/widgets.js";
import { count, number } from "../parts/words.js";

const CORRECTIONS = {
  Void: ["void", {}, "A voided event counts as never sent. It stays in the journal, and can be restored."],
  Restore: ["restore", {}, "A voided event will count as it did before the void, with any amendment that it had."],
  "Restore as sent": ["restore", { as_sent: true }, "It will count as it was first sent, without its amendments."],
};
const NO_FILTER = localOutcome("unchanged", "nothing was done: fill in the search first");

export const REASON = html`<label>Reason, which is kept in the journal<input name="reason" maxlength="1000" /></label>`;
export const confirmByTyping = (word) =>
  html`<label>Type ${word} to confirm<input name="word" pattern=${word} required autocomplete="off" /></label>`;

function Sample({ events, sample }) {
  const named = (one) =>
    html`<li><${Id}>${one.event_type}<//> <${Id}>${one.event_id}<//> of <${Id}>${one.ordering_key}<//></li>`;
  return html`<ul>${sample.map(named)}${events > sample.length && html`<li>and ${number(events - sample.length)} more</li>`}</ul>`;
}

async function correct(name, { choice, stated }, { ask }) {
  const [path, options, consequence] = CORRECTIONS[name];
  const forecast = await post(`events/${path}`, { ...choice, ...options, dry_run: true });
  if (!forecast.events) return forecast;
  const body = html`${stated}<${Sample} ...${forecast} /><${Warnings} of=${forecast} /><p>${consequence}</p>${REASON}`;
  const verb = name.split(" ")[0];
  const asked = await ask(`${verb} ${count(forecast.events, "event")}?`, body, verb);
  const pinned = { ...choice, ...options, to_position: forecast.to_position };
  return asked && post(`events/${path}`, { ...pinned, reason: asked.reason || null });
}

async function redact({ choice, stated }, { ask }) {
  const field = html`${stated}<label>The fields, with commas between them<input name="fields" required /></label>`;
  const named = await ask("Remove which fields?", field, "Continue");
  if (!named) return;
  const fields = named.fields
    .split(",")
    .map((one) => one.trim())
    .filter(Boolean);
  const forecast = await post("events/redact", { ...choice, fields, dry_run: true });
  const { events, messages, to_position } = forecast;
  const body = html`
    ${stated}<${Warnings} of=${forecast} /><p class="text">It goes for good from the journal, and from rows, dead letters and copies that hold it.</p>
    ${messages > 0 && html`<p>So it does from ${number(messages)} of the conflicts and rejected messages.</p>`}${confirmByTyping("redact")}
  `;
  // With nothing left to remove, no confirmation is needed: the request only checks an earlier redaction.
  const agreed =
    !(events || messages) || (await ask(`Remove ${fields.join(", ")} from ${count(events, "event")}?`, body, "Redact"));
  return agreed && post("events/redact", { ...choice, fields, to_position });
}

/** `choose` runs on the click. It returns `choice`, which selects the events, and `stated`, shown in the dialog. */
export function Correct({ name, label = name, about, choose }) {
  async function run(page) {
    const chosen = choose();
    if (!Object.keys(chosen.choice).length) return NO_FILTER;
    return name === "Redact" ? redact(chosen, page) : correct(name, chosen, page);
  }
  const button = html`<${Action} label=${label} about=${about} scope=${name === "Redact" ? "erase" : "operate"} run=${run} />`;
  return !isLimited(useGrant()) && button;
}
