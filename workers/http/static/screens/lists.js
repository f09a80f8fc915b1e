// The screens that are one list: gaps and notices.

import { Action } from "../parts/action.js";
import { post } from "../parts/api.js";
import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { EventLink, Id, KeyLink, Sentence, Title } from "../parts/widgets.js";
import { duration, number, time } from "../parts/words.js";
import { RejectedLink } from "./rejected.js";

const screen = (title, about, path, columns, identity) => () =>
  html`
  <${Title} about=${about}>${title}<//>
  <div class="card wide"><${PagedList} path=${path} noun=${path} columns=${columns} identity=${identity} empty="None." /></div>
`;

export const Gaps = screen(
  "Gaps",
  "Versions that never arrived, the oldest first. A gap blocks nothing, and closes when its source sends the events.",
  "gaps",
  {
    Aggregate: (one) => html`<${Id}>${one.aggregate_id}<//>`,
    "Missing versions": (one) => [...new Set([one.missing_from, one.missing_to])].join(" to "),
    "Learner or key": (one) => html`<${KeyLink} of=${one.ordering_key} />`,
    "Rejected as": ({ rejected_ids }) =>
      rejected_ids.length ? rejected_ids.map((id) => html`<p><${RejectedLink} id=${id} /></p>`) : "–",
    "#Open for": (one) => duration(one.age_seconds),
  },
  (one) => `${one.missing_to} ${one.aggregate_id}`,
);

export const Notices = screen(
  "Notices",
  "Events that were accepted, but probably not meant as they were read. A dismissed notice comes back when a new event causes it.",
  "notices",
  {
    Type: (one) => html`<${Id}>${one.event_type}<//>`,
    Cause: (one) => html`<span class="text"><${Sentence}>${one.text}<//></span>`,
    "#Events": (one) => number(one.count),
    Latest: (one) =>
      html`${one.event_id && html`<${EventLink} id=${one.event_id} position=${one.position} />`}<small>${time(one.noticed_at)}</small>`,
    Actions: ({ event_type, kind, position }) =>
      html`<${Action} label="Dismiss" about="the notice ${kind} of ${event_type}" run=${() => post("notices/dismiss", { event_type, kind, position })} />`,
  },
  (one) => `${one.kind} ${one.event_type}`,
);
