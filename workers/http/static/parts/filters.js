// Search forms. Their values are kept in the URL's parameters.

import { withoutEmpty } from "./api.js";
import { change, place } from "./place.js";
import { html } from "./preact.js";

export const USER = "user:";

/** Trims the text and drops a pasted `user:` or `item:` prefix. Text in double quotes is taken literally. */
export function parseTyped(name, typed) {
  const text = typed.trim();
  if (/^".*"$/s.test(text)) return text.slice(1, -1);
  if (name.endsWith("user_id") && text.startsWith(USER)) return text.slice(USER.length);
  return name === "item_id" ? text.replace(/^item:/, "") : text;
}

/** Keeps spaces around the id, so that the server can point them out and suggest a similar id. */
export const parseUserId = (typed) => (typed === typed.trim() ? parseTyped("user_id", typed) : typed);

/** The fields that differ from the URL. Unchanged fields are not parsed again, because that could alter a valid id. */
export function editedFields(form) {
  const shown = (name) => (place().query[name] ?? "").replace(/[\r\n]/g, "");
  const fields = [...new FormData(form)].filter(([name, typed]) => typed !== shown(name));
  return Object.fromEntries(fields.map(([name, typed]) => [name, parseTyped(name, typed)]));
}

function search(form) {
  const pages = Object.keys(place().query).flatMap((name) => (name.endsWith("page") ? [[name, null]] : []));
  const changes = { ...editedFields(form), ...Object.fromEntries(pages) };
  if (Object.keys(changes).length) change(changes);
}

/** `fields` maps each name to a label, or to a label and its choices. */
export function Filters({ fields, submit = "Search" }) {
  const { query } = place();
  const onSubmit = (event) => {
    event.preventDefault();
    search(event.currentTarget);
  };
  const field = ([name, about]) => {
    const [label, choices] = Array.isArray(about) ? about : [about];
    const options = Object.entries(choices ?? {}).map(
      ([choice, text]) => html`<option value=${choice} defaultSelected=${choice === query[name]}>${text}</option>`,
    );
    const input = html`<input name=${name} defaultValue=${query[name] ?? ""} autocomplete="off" spellcheck=${false} />`;
    return html`<label key=${`${name} ${query[name]}`}>${label}${choices ? html`<select name=${name}>${options}</select>` : input}</label>`;
  };
  return html`<form class="filters search" onSubmit=${onSubmit}>${Object.entries(fields).map(field)}<button>${submit}</button></form>`;
}

/** The values that the URL has for these fields. */
export const filterValues = (fields) =>
  withoutEmpty(Object.fromEntries(Object.entries(place().query).filter(([name]) => Object.hasOwn(fields, name))));

/** Submits the form and returns its values, so that a bulk action applies to the filter that the user sees. */
export function submitSearch(fields) {
  document.querySelector("main form.search").requestSubmit();
  return filterValues(fields);
}

/** The filter in words, for a dialog such as "Void 12 events?". */
export function FilterSummary({ fields, values }) {
  const condition = ([name, value]) => {
    const [label, choices] = [fields[name]].flat();
    return html`<li>${label.split(",")[0]}: <b class="text">${choices?.[value] ?? value}</b></li>`;
  };
  const conditions = Object.entries(values).map(condition);
  return html`<ul class="stated" aria-label="The filter">${conditions.length ? conditions : html`<li>No filter is set.</li>`}</ul>`;
}
