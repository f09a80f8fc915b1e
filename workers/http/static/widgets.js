// The parts that several panels are made of.

import { $, h, sentence, show } from "./dom.js";

const TOAST_MS = 8000;
export const TONES = { healthy: "good", degraded: "warn", unhealthy: "bad" };

export function number(value) {
  return value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });
}

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${number(size > 1 || seconds >= 10 ? Math.round(seconds / size) : seconds)} ${unit}`;
}

export const ago = (instant) => `${duration(Math.max(Math.round((Date.now() - Date.parse(instant)) / 1000), 0))} ago`;
export const pill = (tone, text) => h(`span.pill.${tone}`, {}, text);
export const empty = (text) => h("p.empty.text", {}, sentence(text));
export const actions = (...buttons) => h("div.actions", {}, buttons);
export const heading = (title, ...more) => h("header", {}, h("h2", {}, title), more);
export const learnerLink = (id) => h("a.text", { href: `#/learners/${encodeURIComponent(id)}` }, h("bdi", {}, id));
export const figure = (label, value, unit, tone = "") =>
  h("div.card", {}, h("dt", {}, label), h(`dd.${tone}`, {}, value, unit && h("small", {}, unit)));

/** A heading that starts with # is over numbers; one in brackets is only for screen readers. */
export function table(headings, rows) {
  const cell = (text) =>
    h(text[0] === "#" ? "th.number" : "th", { scope: "col" }, h(text[0] === "(" ? "span.unseen" : "span", {}, text.replace(/[#()]/g, "")));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, headings.map(cell))), h("tbody", {}, rows)));
}

let toastTimer;

export function toast(text) {
  show($("toast"), sentence(text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => show($("toast")), TOAST_MS);
}

/** What `act` returns, or its error, is shown. The button keeps the focus meanwhile, which a disabled one would lose. */
export function button(label, about, act) {
  async function onclick({ currentTarget: pressed }) {
    if (pressed.ariaDisabled) return;
    pressed.ariaDisabled = "true";
    const outcome = await act().catch((error) => error.message);
    pressed.ariaDisabled = null;
    if (outcome) toast(outcome);
    dispatchEvent(new Event("changed"));
  }
  return h("button", { onclick, "aria-label": about && `${label} ${about}` }, label);
}

/** Resolves to whether `confirm` was pressed. */
export function dialog(title, content, confirm) {
  const box = $("dialog");
  const closer = (kind, label, answer) => h(kind, { onclick: () => box.close(answer), autofocus: !answer && "" }, label);
  const buttons = actions(closer("button", confirm ? "Cancel" : "Close", ""), confirm && closer("button.primary", confirm, "yes"));
  box.replaceChildren(h("h2.text", { id: "dialog-title" }, title), ...content, buttons);
  box.returnValue = "";
  box.showModal();
  return new Promise((resolve) => (box.onclose = () => resolve(box.returnValue === "yes")));
}

export const confirmed = (title, consequence, label) => dialog(title, [h("p", {}, consequence)], label);
