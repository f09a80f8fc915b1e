// The paged list that all screens use. The current page is kept in the URL.

import { get } from "./api.js";
import { Loaded, useLoad } from "./load.js";
import { change, place } from "./place.js";
import { html, useEffect, useRef } from "./preact.js";
import { columnsOf, Empty, Table } from "./widgets.js";
import { count, number } from "./words.js";

const CURSOR_SEPARATOR = ".";

const slice = (items, offset, size) => ({
  items: items.slice(offset, offset + size),
  total: items.length,
  next_offset: offset + size < items.length ? offset + size : null,
});

const withheld = (members) => html`
  <p class="warning" role="status">
    ${count(members, "member")} may have left the group, and a token for it does not read them until that is settled.
  </p>
`;

/**
 * The rows come from `path`, unless they are given as `items`.
 *
 * With `start`, the list pages by cursor, and `start` names the cursor's query parameter. The URL then holds the
 * cursor of every page so far, because a cursor leads only forwards. Without `start`, the list pages by offset, and
 * needs a `total` from the answer or the caller.
 *
 * `actions` and `columns` are optional. `table` replaces the default table. With `exact`, numbers keep all their digits.
 */
export function PagedList({ path, items, query = {}, name = "page", size = 20, start, seconds, ...shown }) {
  const page = place().query[name];
  const offset = start ? 0 : (Math.max(Number.parseInt(page, 10) || 1, 1) - 1) * size;
  const starts = start && page ? page.split(CURSOR_SEPARATOR) : [];
  const asked = { ...query, limit: size, ...(start ? { [start]: starts.at(-1) } : { offset }) };
  const state = useLoad(
    [path, asked],
    async () => (items ? slice(items, offset, size) : get(path, asked, 20, shown.exact)),
    seconds,
  );
  // The previous page stays, marked as busy, until the next has loaded. That keeps the focus and the scroll position.
  const [kept, list] = [useRef({}), JSON.stringify([path, query])];
  const loadingPage = !state.id && kept.current.list === list;
  if (state.id) kept.current = { list, state, offset, starts };
  const total = shown.total ?? (loadingPage ? kept.current.state : state).data?.total;
  const last = Math.max(Math.ceil(total / size), 1);
  const pastTheEnd = offset > 0 && state.data?.items.length === 0;
  useEffect(() => {
    if (pastTheEnd) change({ [name]: Math.min(last, offset / size) }, { replace: true });
  }, [pastTheEnd, offset]);

  const pageButton = (label, to) => html`
    <button type="button" key=${label} aria-label="${label} page of ${shown.noun}" aria-disabled=${to === undefined}
      onClick=${() => to === undefined || change({ [name]: to })}>${label}</button>
  `;

  function pagerByStart({ items, next_position, next_cursor }) {
    const [{ starts }, next] = [kept.current, next_position ?? next_cursor];
    const to = (own) => own.join(CURSOR_SEPARATOR);
    const hasPages = starts.length > 0 || Boolean(next);
    const where = [hasPages && `Page ${starts.length + 1}`, items.length > 0 && total && `${number(total)} in all`];
    return [
      html`<span class="muted">${where.filter(Boolean).join(" · ")}</span>`,
      hasPages && [
        pageButton("First", starts.length ? null : undefined),
        pageButton("Previous", starts.length ? to(starts.slice(0, -1)) : undefined),
        pageButton("Next", next ? to([...starts, next]) : undefined),
      ],
    ];
  }

  function pagerByOffset({ items, ...answer }) {
    const { offset } = kept.current;
    const [current, more] = [offset / size + 1, answer.next_offset !== null];
    return [
      items.length > 0 &&
        html`<span class="muted">${number(offset + 1)}–${number(offset + items.length)} of ${number(total)}</span>`,
      (offset > 0 || more) && [
        pageButton("Previous", offset ? current - 1 : undefined),
        pageButton("Next", more ? current + 1 : undefined),
      ],
    ];
  }

  function rows({ items, next_position }) {
    const { columns = items.length && columnsOf(items[0]), identity, empty } = shown;
    if (items.length && shown.table) return shown.table(items);
    if (items.length) return html`<${Table} columns=${columns} rows=${items} identity=${identity} />`;
    if (next_position) return html`<${Empty}>None in this stretch of the journal. Next searches on.<//>`;
    return html`<${Empty}>${pastTheEnd ? "Loading…" : page && start ? "There are no more." : empty}<//>`;
  }

  return html`
    <${Loaded} state=${loadingPage ? kept.current.state : state}>${(answer) => html`
      <div class="pager" aria-busy=${loadingPage}><div class="actions">${answer.items.length > 0 && shown.actions?.(answer)}</div>${(start ? pagerByStart : pagerByOffset)(answer)}</div>
      ${answer.unreadable?.map((cause) => html`<p role="status">Some events are left out: ${cause}.</p>`)}
      ${answer.withheld > 0 && withheld(answer.withheld)}
      ${rows(answer)}
    `}<//>
  `;
}
