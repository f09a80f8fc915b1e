// Buttons that act on the server, with their confirmation dialogs and outcomes.

import { SCREEN_LEFT } from "./api.js";
import { useScope } from "./grant.js";
import { change } from "./place.js";
import { announce, html, useEvents, useLayoutEffect, useRef, useState } from "./preact.js";
import { Sentence, Text } from "./widgets.js";

const SUCCESS_MS = 10_000;
const TONES = { failed: "bad", pending: "warn", warning: "warn", unchanged: "warn", done: "good" };

let [outcomes, question, visits] = [JSON.parse(sessionStorage.outcomes ?? "[]"), null, 0];

/** Cancels the open dialog, which belongs to the page on which its button was pressed. */
function leavePage() {
  visits += 1;
  question?.answer(null);
}
for (const name of ["hashchange", "popstate"]) addEventListener(name, leavePage);

/** An outcome that the page determines itself, in the form of a server's answer. `kind` is a key of `TONES`. */
export const localOutcome = (kind, text) => ({ outcome: { parts: [{ kind, text }] } });

const inWords = ({ text, cause }) => (cause ? `${text}: ${cause}` : text);
const toneOf = ({ parts }) => TONES[Object.keys(TONES).find((kind) => parts.some((part) => part.kind === kind))];

function setOutcomes(latest) {
  outcomes = latest;
  const lasting = latest.filter((one) => toneOf(one) !== "good");
  if (lasting.length) sessionStorage.outcomes = JSON.stringify(lasting);
  else sessionStorage.removeItem("outcomes");
  announce("told");
}

const dismiss = (outcome) => setOutcomes(outcomes.filter((one) => one !== outcome));

export function forgetActions() {
  leavePage();
  setOutcomes([]);
}

/** Resolves to the values of the dialog's fields if `confirm` is pressed, and otherwise to null. */
function ask(title, body, confirm) {
  question?.answer(null);
  return new Promise((resolve) => {
    const answer = (values) => {
      question = null;
      announce("told");
      resolve(values);
    };
    question = { title, body, confirm, answer };
    announce("told");
  });
}

function thisPage() {
  const visit = visits;
  const ifStillOnPage =
    (act) =>
    async (...args) =>
      visit === visits ? act(...args) : null;
  return { ask: ifStillOnPage(ask), change: ifStillOnPage(change) };
}

function failed(error) {
  if (error === SCREEN_LEFT) return;
  const { message, status, changes } = error;
  const unknown = changes && (!status || status === 503);
  return localOutcome(
    "failed",
    unknown ? `${message}. It may still have been done; look before you repeat it` : message,
  );
}

function showOutcome(outcome) {
  const others = outcomes.filter((one) => toneOf(one) !== "good" && JSON.stringify(one) !== JSON.stringify(outcome));
  setOutcomes([...others, outcome]);
  if (toneOf(outcome) === "good") setTimeout(() => dismiss(outcome), SUCCESS_MS);
}

/**
 * A button, shown if the token has the scope. `run` gets `ask` and `change`, which do nothing once the user has left
 * the page. `run` returns the server's answer, which has an `outcome`, or nothing if the user cancelled.
 */
export function Action({ label, about, scope = "operate", type = "button", run }) {
  const [busy, setBusy] = useState(false);
  async function onClick(event) {
    event.preventDefault();
    if (busy) return;
    setBusy(true);
    const token = sessionStorage.token;
    const answer = await run(thisPage()).catch(failed);
    setBusy(false);
    announce("changed");
    if (answer?.outcome && token === sessionStorage.token)
      showOutcome({ action: `${label} ${about}`, ...answer.outcome });
  }
  // This uses aria-disabled, because a disabled button would lose the focus.
  const button = html`<button type=${type} aria-label="${label} ${about}" aria-disabled=${busy} onClick=${onClick}>${label}</button>`;
  return useScope(scope) && button;
}

/** The warnings of a dry run, for a confirmation dialog. */
export const Warnings = ({ of }) =>
  of.outcome.parts.map((part) => html`<p class="warning text"><${Sentence}>${inWords(part)}<//></p>`);

function Dialog({ title, body, confirm, answer }) {
  const box = useRef();
  useLayoutEffect(() => box.current.showModal(), []);
  const close = (values) => {
    box.current.close();
    answer(values);
  };
  const onSubmit = (event) => {
    event.preventDefault();
    close(Object.fromEntries(new FormData(event.currentTarget)));
  };
  return html`
    <dialog ref=${box} aria-labelledby="question" onCancel=${() => close(null)}>
      <form onSubmit=${onSubmit}>
        <h2 id="question"><${Text}>${title}<//></h2>
        ${body}
        <div class="actions">
          <button type="button" onClick=${() => close(null)}>${confirm ? "Cancel" : "Close"}</button>
          ${confirm && html`<button class="primary">${confirm}</button>`}
        </div>
      </form>
    </dialog>
  `;
}

/** A plain success disappears by itself. Other outcomes stay until they are dismissed. */
export function DialogAndOutcomes() {
  useEvents("told");
  const part = (one) => html`<li class="text" data-kind=${one.kind}><${Sentence}>${inWords(one)}<//></li>`;
  const outcome = (one) => html`
    <div class=${toneOf(one)}>
      <div><b><${Text}>${one.action}<//></b><ul>${one.parts.map(part)}</ul></div>
      <button type="button" class="quiet" onClick=${() => dismiss(one)}>Dismiss</button>
    </div>
  `;
  return html`
    <div id="outcomes" role="status">${outcomes.map(outcome)}</div>
    ${question && html`<${Dialog} key=${question.title} ...${question} />`}
  `;
}
