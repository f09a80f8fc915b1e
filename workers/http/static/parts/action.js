// The one way to do something: ask if need be, do it, and say what really happened.

import { announce, createContext, html, useContext, useEvents, useLayoutEffect, useRef, useState } from "./preact.js";
import { Sentence } from "./widgets.js";

const SUCCESS_MS = 10_000;
export const Scopes = createContext([]);
export const useScope = (scope) => useContext(Scopes).includes(scope);

let [outcomes, question] = [JSON.parse(sessionStorage.failures ?? "[]"), null];
for (const name of ["hashchange", "popstate"]) addEventListener(name, () => question?.answer(null));

export const done = (text) => ({ tone: "good", text });
export const notDone = (text) => ({ tone: "bad", text });

function setOutcomes(latest) {
  outcomes = latest;
  const failures = latest.filter((one) => one.tone === "bad");
  if (failures.length) sessionStorage.failures = JSON.stringify(failures);
  else sessionStorage.removeItem("failures");
  announce("told");
}

const dismiss = (outcome) => setOutcomes(outcomes.filter((one) => one !== outcome));

export function forgetActions() {
  question?.answer(null);
  setOutcomes([]);
}

/** Resolves to the values of the dialog's fields if `confirm` is pressed, and otherwise to null. */
export function ask(title, body, confirm) {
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

function failed(label, error) {
  const unknown = !error.status || error.status === 503;
  return notDone(
    `${label}: ${error.message}.${unknown ? " It may still have been done; look before you repeat it." : ""}`,
  );
}

/** A button, if the token has the scope. `run` gives `done(...)`, `notDone(...)`, or nothing if it was called off. */
export function Action({ label, about, scope = "operate", type = "button", run }) {
  const [busy, setBusy] = useState(false);
  async function onClick(event) {
    event.preventDefault();
    if (busy) return;
    setBusy(true);
    const token = sessionStorage.token;
    const outcome = await run().catch((error) => failed(`${label} ${about}`, error));
    setBusy(false);
    announce("changed");
    if (!outcome || token !== sessionStorage.token) return;
    setOutcomes([...outcomes.filter((one) => one.tone === "bad" && one.text !== outcome.text), outcome]);
    if (outcome.tone === "good") setTimeout(() => dismiss(outcome), SUCCESS_MS);
  }
  // A button that is disabled would lose the focus.
  const button = html`<button type=${type} aria-label="${label} ${about}" aria-disabled=${busy} onClick=${onClick}>${label}</button>`;
  return useScope(scope) && button;
}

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
        <h2 id="question" class="text">${title}</h2>
        ${body}
        <div class="actions">
          <button type="button" onClick=${() => close(null)}>${confirm ? "Cancel" : "Close"}</button>
          ${confirm && html`<button class="primary">${confirm}</button>`}
        </div>
      </form>
    </dialog>
  `;
}

/** The open question, and the outcomes. A failure stays until it is dismissed. */
export function Conversation() {
  useEvents("told");
  const outcome = (one) => html`
    <p class=${one.tone}><span class="text"><${Sentence}>${one.text}<//></span>
      <button type="button" class="quiet" onClick=${() => dismiss(one)}>Dismiss</button></p>
  `;
  return html`
    <div id="outcomes" role="status">${outcomes.map(outcome)}</div>
    ${question && html`<${Dialog} key=${question.title} ...${question} />`}
  `;
}
