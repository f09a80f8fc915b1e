// Search forms. Their values are the address's parameters.

import { given } from "./api.js";
import { change, place } from "./place.js";
import { html } from "./preact.js";

export const USER = "user:";

/** What was typed may be pasted from a page. In double quotes it is taken as it is, spaces too. */
export function meant(name, typed) {
  const text = typed.trim();
  if (/^".*"$/s.test(text)) return text.slice(1, -1);
  if (name.endsWith("user_id") && text.startsWith(USER)) return text.slice(USER.length);
  return name === "item_id" ? text.replace(/^item:/, "") : text;
}

/** A learner's id. Spaces around it stay, so that the server can say what is wrong and which id is near. */
export const meantId = (typed) => (typed === typed.trim() ? meant("user_id", typed) : typed);

/** The fields that differ from the address. The others are not read again, since a link can put any id there. */
export function edited(form) {
  const shown = (name) => (place().query[name] ?? "").replace(/[\r\n]/g, "");
  const fields = [...new FormData(form)].filter(([name, typed]) => typed !== shown(name));
  return Object.fromEntries(fields.map(([name, typed]) => [name, meant(name, typed)]));
}

function search(form) {
  const pages = Object.keys(place().query).flatMap((name) => (name.endsWith("page") ? [[name, null]] : []));
  const changes = { ...edited(form), ...Object.fromEntries(pages) };
  if (Object.keys(changes).length) change(changes);
}

/** A field is a label, or a label with its choices. */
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

/** The values that the address has for these fields. */
export const chosen = (fields) =>
  given(Object.fromEntries(Object.entries(place().query).filter(([name]) => Object.hasOwn(fields, name))));

/** For an action on all that match: search for what the form shows now, and give those values. */
export function searched(fields) {
  document.querySelector("main form.search").requestSubmit();
  return chosen(fields);
}

/** The values in words, for a question such as "Void 12 events?". */
export function Stated({ fields, values }) {
  const condition = ([name, value]) => {
    const [label, choices] = [fields[name]].flat();
    return html`<li>${label.split(",")[0]}: <b class="text">${choices?.[value] ?? value}</b></li>`;
  };
  const conditions = Object.entries(values).map(condition);
  return html`<ul class="stated" aria-label="The filter">${conditions.length ? conditions : html`<li>No filter is set.</li>`}</ul>`;
}
