// The frame: signing in, the navigation, whether the server still answers, and which screen is shown.

import { Conversation, forgetActions, Scopes } from "./parts/action.js";
import { get } from "./parts/api.js";
import { useLoad } from "./parts/load.js";
import { decoded, keepScrollInAddress, link, place } from "./parts/place.js";
import { announce, html, render, useEffect, useEvents, useState } from "./parts/preact.js";
import { ThemeButton } from "./parts/theme.js";
import { Empty, Title } from "./parts/widgets.js";
import { BigQuery } from "./screens/bigquery.js";
import { DeadLetters } from "./screens/dead-letters.js";
import { Events } from "./screens/events.js";
import { Learner } from "./screens/learner.js";
import { Gaps, Notices, OperatorActions } from "./screens/lists.js";
import { Overview } from "./screens/overview.js";
import { Reactions } from "./screens/reactions.js";
import { Rejected } from "./screens/rejected.js";
import { Verify } from "./screens/verify.js";

const TOKEN = "#token=";
const SCREENS = {
  "": { label: "Overview", scope: "operate", Screen: Overview },
  "dead-letters": { label: "Dead letters", scope: "operate", Screen: DeadLetters },
  rejected: { label: "Rejected", scope: "operate", Screen: Rejected },
  gaps: { label: "Gaps", scope: "operate", Screen: Gaps },
  notices: { label: "Notices", scope: "operate", Screen: Notices },
  events: { label: "Events", scope: "read", Screen: Events },
  reactions: { label: "Reactions", scope: "operate", Screen: Reactions },
  bigquery: { label: "BigQuery", scope: "operate", Screen: BigQuery },
  verify: { label: "Verify", scope: "operate", Screen: Verify },
  actions: { label: "Actions", scope: "operate", Screen: OperatorActions },
  learners: { Screen: Learner },
};
let signedOut = false;

function signIn(token) {
  sessionStorage.token = token;
  signedOut = false;
  announce("moved");
}

function takeTokenFromAddress() {
  if (!location.hash.startsWith(TOKEN)) return;
  const token = decoded(location.hash.slice(TOKEN.length));
  history.replaceState(null, "", "#/");
  signIn(token);
}

function signOut() {
  signedOut = true;
  sessionStorage.removeItem("token");
  forgetActions();
  document.title = "Projections";
  announce("moved");
}

function Login() {
  const [problem, setProblem] = useState("");
  useEffect(() => document.querySelector("#token").focus(), []);
  function onSubmit(event) {
    event.preventDefault();
    const token = new FormData(event.currentTarget).get("token").trim();
    sessionStorage.token = token;
    get("token").then(
      () => signIn(token),
      (error) =>
        setProblem(error.status === 401 ? "That token is not this server's, or it has expired." : error.message),
    );
  }
  return html`
    <form id="login" class="card" onSubmit=${onSubmit}>
      <h1>Sign in</h1>
      <p class="muted">Give the server's <code>API_TOKEN</code>, or a token from <code>projections token</code>.</p>
      <label for="token">API token</label>
      <input id="token" name="token" type="password" autocomplete="current-password" required />
      <p class="bad" role="alert">${problem}</p>
      <button class="primary">Sign in</button>
    </form>
  `;
}

function Find() {
  function onSubmit(event) {
    event.preventDefault();
    location.hash = link("learners", new FormData(event.currentTarget).get("id"));
    event.currentTarget.reset();
  }
  return html`
    <form id="find" role="search" onSubmit=${onSubmit}>
      <input name="id" aria-label="Find a learner by id" placeholder="Find a learner by id" maxlength="400"
        autocomplete="off" spellcheck=${false} aria-keyshortcuts="/" required />
      <kbd aria-hidden="true">/</kbd>
    </form>
  `;
}

function Bar({ children }) {
  const leave = () => {
    history.replaceState(null, "", "#/");
    signOut();
  };
  return html`
    <header class="bar">
      <a class="brand" href="#/"><img src="static/icon.svg" alt="" width="26" height="26" />Projections</a>
      ${children}
      <nav aria-label="More">
        <a href="docs">API</a><a href="metrics">Metrics</a><${ThemeButton} />
        ${!signedOut && sessionStorage.token && html`<button type="button" class="quiet" onClick=${leave}>Sign out</button>`}
      </nav>
    </header>
  `;
}

function Current({ scopes }) {
  const { screen, id } = place();
  const exists = Object.hasOwn(SCREENS, screen) && (screen !== "learners" || id !== "");
  const { label, scope, Screen } = exists ? SCREENS[screen] : {};
  useEffect(() => {
    document.title = [id, label, "Projections"].filter(Boolean).join(" · ");
    if (!document.activeElement.matches("input")) document.querySelector("main h1")?.focus({ preventScroll: true });
  }, [screen, id]);
  if (Screen && (!scope || scopes.includes(scope))) return html`<${Screen} key=${`${screen} ${id}`} id=${id} />`;
  const why = Screen ? `This needs the scope ${scope}, which the token lacks.` : "There is no such screen.";
  return html`<${Title}>${label ?? "Not found"}<//><div class="card wide"><${Empty}>${why}<//></div>`;
}

/** The server is asked each second, so that one which has frozen shows within five. */
function Console() {
  const { data: grant, error, at } = useLoad([], () => get("token", {}, 3), 1);
  const scopes = grant?.scopes ?? [];
  const tab = ([name, { label, scope }]) =>
    scopes.includes(scope) &&
    html`<a href=${link(name)} aria-current=${name === place().screen ? "page" : null}>${label}</a>`;
  const since = at ? ` Everything below is from ${new Date(at).toLocaleTimeString("en-GB")} or earlier.` : "";
  return html`
    <${Scopes.Provider} value=${scopes}>
      <${Bar}><${Find} /><//>
      <nav class="tabs screens" aria-label="Screens">${Object.entries(SCREENS).map(tab)}</nav>
      ${error && html`<p id="cut-off" role="alert"><b>Cut off:</b> ${error.message}.${since} Trying again.</p>`}
      <main class=${error ? "page cut-off" : "page"}>${grant && html`<${Current} scopes=${scopes} />`}</main>
      <${Conversation} />
    <//>
  `;
}

function Frame() {
  useEvents("hashchange", "popstate", "moved");
  return signedOut ? html`<${Bar} /><main><${Login} /></main>` : html`<${Console} key=${sessionStorage.token} />`;
}

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    document.querySelector("#find input")?.focus();
  }
});
addEventListener("hashchange", takeTokenFromAddress);
addEventListener("signed-out", signOut);
takeTokenFromAddress();
keepScrollInAddress();
render(html`<${Frame} />`, document.body);
