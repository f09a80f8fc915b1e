// Dead letters, with retry and discard.

import { get, post } from "./api.js";
import { $, h, show } from "./dom.js";
import { actions, ago, button, confirmed, count, dialog, empty, heading, learnerLink, pill, table } from "./widgets.js";

const SHOWN = 20;
const USER = "user:";

export async function showDeadLetters() {
  const { items, more, problem } = await get("dead-letters", { limit: SHOWN }).catch((problem) => ({ items: [], problem }));
  const all = items.some((one) => one.projector) && actions(button("Retry all", "dead letters", () => act("retry", { all: true })));
  show(
    $("dead-letters"),
    heading("Dead letters", items.length > 0 && pill("warn", `${items.length}${more ? "+" : ""}`), all),
    items.length
      ? table(["Key", "Projector", "Error", "(Actions)"], items.map(row))
      : empty(problem?.message ?? "None. No event has failed for good."),
    more && empty(`These are the oldest ${SHOWN}; \`projections dlq list\` has the rest.`),
  );
}

function row({ id, ordering_key: key, projector, event_type, error, attempts, last_failed_at }) {
  const about = `dead letter ${id}`;
  const retry = projector && button("Retry", about, () => act("retry", { ids: [id] }));
  return h(
    "tr", { "data-key": id },
    h("td.text", {}, key.startsWith(USER) ? learnerLink(key.slice(USER.length)) : key),
    h("td", {}, projector ?? "conflict"),
    h("td.text", {}, error.slice(0, 200), h("small", {}, `${event_type} · ${count(attempts, "attempt")} · ${ago(last_failed_at)}`)),
    h("td", {}, actions(button("Show", about, () => open(id)), retry, button("Discard", about, () => discard(id)))),
  );
}

async function act(verb, choice) {
  const { items } = await post(`dead-letters/${verb}`, choice);
  const failed = items.filter((one) => one.error);
  if (failed.length) return `${failed.length} of ${items.length} still failing: ${failed[0].error}`;
  return `${count(items.length, "dead letter")} ${verb === "retry" ? "resolved" : "discarded"}`;
}

async function discard(id) {
  const consequence = "The projector will do without this event for good, through every rebuild. The key's later events go on.";
  if (await confirmed(`Discard dead letter ${id}?`, consequence, "Discard")) return act("discard", { ids: [id] });
}

async function open(id) {
  const { error, data, traceback } = await get(`dead-letters/${id}`);
  const blocks = [data, traceback].filter(Boolean).map((text) => h("pre", { tabindex: 0 }, text));
  await dialog(`Dead letter ${id}`, [h("p.text", {}, error), ...blocks]);
}
