// The screens that are one list: gaps and notices.

import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { EventLink, Sentence, Text, Title } from "../parts/widgets.js";
import { duration, number, time } from "../parts/words.js";

const screen = (title, about, path, columns) => () =>
  html`
  <${Title} about=${about}>${title}<//>
  <div class="card wide"><${PagedList} path=${path} noun=${path} columns=${columns} empty="None." /></div>
`;

export const Gaps = screen(
  "Gaps",
  "Versions that never arrived, the oldest first. A gap blocks nothing, and closes when its source sends the events.",
  "gaps",
  {
    Aggregate: (one) => html`<${Text}>${one.aggregate_id}<//>`,
    "Missing versions": (one) => [...new Set([one.missing_from, one.missing_to])].join(" to "),
    "#Open for": (one) => duration(one.age_seconds),
  },
);

export const Notices = screen(
  "Notices",
  "Events that were accepted, but probably not meant as they were read.",
  "notices",
  {
    Type: (one) => html`<${Text}>${one.event_type}<//>`,
    Cause: (one) => html`<span class="text"><${Sentence}>${one.text}<//></span>`,
    "#Events": (one) => number(one.count),
    Latest: (one) =>
      html`${one.event_id && html`<${EventLink} id=${one.event_id} position=${one.position} />`}<small>${time(one.noticed_at)}</small>`,
  },
);
