// Messages that the journal refused.

import { Action } from "../parts/action.js";
import { get, post } from "../parts/api.js";
import { chosen, Filters } from "../parts/filters.js";
import { PagedList } from "../parts/list.js";
import { html } from "../parts/preact.js";
import { Code, Facts, LearnerLink, Text, Title } from "../parts/widgets.js";
import { count, pairs, time } from "../parts/words.js";

const FIELDS = {
  user_id: "User",
  error: "Cause contains",
  kind: ["Kind", { "": "any", invalid: "invalid", refused: "refused by a rule" }],
};

async function retry(choice) {
  const { accepted, duplicate, rejected, dropped = 0, waiting = 0 } = await post("rejected/retry", choice);
  const counts = { accepted, "already stored": duplicate, "dropped by a reader": dropped, "rejected again": rejected };
  counts["waiting for a strict projector"] = waiting;
  const parts = Object.entries(counts).flatMap(([what, times]) => (times ? `${count(times, "message")} ${what}` : []));
  if (!parts.length)
    return notDone("Nothing was stored: no rejected message matches any more, or its user was erased.");
  return (rejected || waiting ? notDone : done)(`${parts.join("; ")}.`);
}

async function show(id) {
  const one = await get(`rejected/${id}`);
  const facts = { Cause: one.reason, Received: time(one.rejected_at), Attributes: pairs(one.attributes) || "none" };
  const exact = one.data_base64 && html`<${Code} title="They are not UTF-8. In base64">${one.data_base64}<//>`;
  await ask(
    `Rejected message ${id}`,
    html`<${Facts} of=${facts} /><${Code} title=${count(one.bytes, "byte")}>${one.data}<//>${exact}`,
  );
}

const COLUMNS = {
  Received: (one) => html`<time>${time(one.rejected_at)}</time>`,
  Users: (one) => one.user_ids.slice(0, 5).map((id) => html`<p><${LearnerLink} id=${id} /></p>`),
  Cause: (one) => html`<${Text}>${one.reason}<//>`,
  "#Bytes": (one) => one.bytes,
  Actions: ({ id }) => html`
    <div class="actions">
      <${Action} label="Show" about="rejected message ${id}" run=${() => show(id)} />
      <${Action} label="Retry" about="rejected message ${id}" run=${() => retry({ ids: [id] })} />
    </div>
  `,
};

export function Rejected() {
  const filters = chosen(FIELDS);
  const actions = ({ total }) =>
    html`<${Action} label="Retry all ${total}" about="rejected messages" run=${() => retry({ ...filters, all: true })} />`;
  return html`
    <${Title} about="They are not in the journal. Retry helps once the cause has gone; otherwise send them again, corrected.">Rejected messages<//>
    <div class="card wide">
      <${Filters} fields=${FIELDS} />
      <${PagedList} path="rejected" query=${{ ...filters, order: "newest" }} noun="rejected messages" columns=${COLUMNS}
        identity=${(one) => one.id} actions=${actions} empty=${Object.keys(filters).length ? "None match." : "None."} />
    </div>
  `;
}
