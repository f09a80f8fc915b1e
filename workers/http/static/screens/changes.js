// What one event did to the rows.

import { html } from "../parts/preact.js";
import { Id, Pill, Text } from "../parts/widgets.js";
import { value } from "../parts/words.js";

export function Changes({ step: { changes, left_out, unreadable } }) {
  const column = (kind, [name, { before, after }]) =>
    `${name} ${kind === "changed" ? `${value(before)} → ` : ""}${value(after)}`;
  const row = ({ table, key, kind, columns }) => html`
    <li>
      <b class="name">${table}</b> <${Id}>${Object.values(key).slice(1).join(", ")}<//> ${kind !== "changed" && html`<${Pill} tone="muted">${kind}<//>`}
      ${
        kind !== "deleted" &&
        html`<small><${Text}>${Object.entries(columns)
          .map((one) => column(kind, one))
          .join("; ")}<//></small>`
      }
    </li>
  `;
  const notes = [
    ...Object.entries(left_out).map(([name, why]) => `${name}: ${why}`),
    ...(unreadable ? [`It cannot be read: ${unreadable}`] : []),
  ];
  if (!changes.length && !notes.length) return html`<p class="muted">No row.</p>`;
  return html`<ul class="changes">${changes.filter((one) => one.kind !== "changed" || Object.keys(one.columns).length).map(row)}${notes.map((note) => html`<li class="text warn">${note}</li>`)}</ul>`;
}
