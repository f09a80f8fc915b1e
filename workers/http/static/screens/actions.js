// What operators did.

import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { Pill, Text, Title } from "../parts/widgets.js";
import { pairs, time } from "../parts/words.js";

const screen = (title, about, path, columns) => () =>
  html`
  <${Title} about=${about}>${title}<//>
  <div class="card wide"><${PagedList} path=${path} noun=${path} columns=${columns} empty="None." /></div>
`;

export const OperatorActions = screen(
  "Actions",
  "Operators' changes and every export, by route, command or task, the latest first.",
  "actions",
  {
    When: (one) => html`<time>${time(one.at)}</time>`,
    Who: (one) => html`<${Text}>${one.who}<//><small>by ${one.via}</small>`,
    Action: (one) => html`<b>${one.action}</b><small class="text">${pairs(one.details)}</small>`,
    Outcome: (one) => html`<${Pill} tone=${{ done: "good", failed: "bad" }[one.outcome] ?? "muted"}>${one.outcome}<//>`,
  },
);
