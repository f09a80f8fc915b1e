// The console's frame: the navigation, the check that the server answers, and the current screen.

import { DialogAndOutcomes } from "./parts/action.js";
import { endLoads, probe } from "./parts/api.js";
import { parseUserId } from "./parts/filters.js";
import { Grant, isLimited, mayOpen, startScreen, useGrant } from "./parts/grant.js";
import { useLoad } from "./parts/load.js";
import { keepScrollInAddress, link, place } from "./parts/place.js";
import { announce, html, render, useEffect, useEvents, useLayoutEffect } from "./parts/preact.js";
import { isSignedOut, Login, leave, watchForTokens } from "./parts/session.js";
import { ThemeButton } from "./parts/theme.js";
import { Empty, Title } from "./parts/widgets.js";
import { OperatorActions } from "./screens/actions.js";
import { BigQuery } from "./screens/bigquery.js";
import { DeadLetters } from "./screens/dead-letters.js";
import { Events } from "./screens/events.js";
import { Groups } from "./screens/groups.js";
import { Inbox } from "./screens/inbox.js";
import { Learners } from "./screens/learners.js";
import { Gaps, Notices } from "./screens/lists.js";
import { TableMap } from "./screens/map.js";
import { Overview } from "./screens/overview.js";
import { Reactions } from "./screens/reactions.js";
import { Rejected } from "./screens/rejected.js";
import { Tables } from "./screens/tables.js";
import { Verify } from "./screens/verify.js";

const SCREENS = {
  "": ["Overview", Overview],
  map: ["Map", TableMap],
  learners: ["Learners", Learners],
  groups: ["Groups", Groups],
  events: ["Events", Events],
  tables: ["Tables", Tables],
  "dead-letters": ["Dead letters", DeadLetters],
  rejected: ["Rejected", Rejected],
  gaps: ["Gaps", Gaps],
  notices: ["Notices", Notices],
  inbox: ["Inbox", Inbox],
  reactions: ["Reactions", Reactions],
  bigquery: ["BigQuery", BigQuery],
  verify: ["Verify", Verify],
  actions: ["Actions", OperatorActions],
};

/** The search box. The server suggests no similar ids to a limited token, so its input is trimmed here. */
function Find() {
  const grant = useGrant();
  function onSubmit(event) {
    event.preventDefault();
    const typed = new FormData(event.currentTarget).get("id");
    location.hash = link("learners", parseUserId(isLimited(grant) ? typed.trim() : typed));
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
  const grant = useGrant();
  return html`
    <header class="bar">
      <a class="brand" href="#/"><img src="static/icon.svg" alt="" width="26" height="26" />Projections</a>
      ${children}
      <nav aria-label="More">
        <a href="docs">API</a>${mayOpen(grant, "") && html`<a href="metrics">Metrics</a>`}<${ThemeButton} />
        ${!isSignedOut() && sessionStorage.token && html`<button type="button" class="quiet" onClick=${leave}>Sign out</button>`}
      </nav>
    </header>
  `;
}

function whyForbidden(grant) {
  if (!startScreen(grant))
    return "The console needs a token with the scope read, operate or erase, and this one has none.";
  const limit = isLimited(grant) ? ", and is only for some users" : "";
  return `Your token cannot open this. Its scopes are ${grant.scopes.join(", ")}${limit}.`;
}

function Current() {
  const [grant, { screen, id }] = [useGrant(), place()];
  const [label, Screen] = Object.hasOwn(SCREENS, screen) ? SCREENS[screen] : ["Not found"];
  const [allowed, start] = [mayOpen(grant, screen, id), startScreen(grant)];
  useLayoutEffect(() => endLoads, [screen, id]);
  useEffect(() => {
    if (screen === "" && !allowed && start) {
      history.replaceState(null, "", link(...start));
      announce("moved");
    }
    document.title = [id, label, "Projections"].filter(Boolean).join(" · ");
    if (!document.activeElement.matches("input")) document.querySelector("main h1")?.focus({ preventScroll: true });
  }, [screen, id]);
  if (Screen && allowed) return html`<${Screen} key=${`${screen} ${id}`} id=${id} />`;
  if (screen === "" && start) return null;
  const why = Screen ? whyForbidden(grant) : "There is no such screen.";
  return html`<${Title}>${label}<//><div class="card wide"><${Empty}>${why}<//></div>`;
}

function Screens() {
  const grant = useGrant();
  const tab = ([name, [label]]) => {
    const id = name === "learners" && !mayOpen(grant, name) ? (grant.user_id ?? "") : "";
    const current = name === place().screen ? "page" : null;
    return mayOpen(grant, name, id) && html`<a href=${link(name, id)} aria-current=${current}>${label}</a>`;
  };
  return html`<nav class="tabs screens" aria-label="Screens">${Object.entries(SCREENS).map(tab)}</nav>`;
}

/** Polls the server every second, so that a frozen server is reported within five seconds. */
function Console() {
  const { data, error, at } = useLoad([], () => probe("token", 3), 1);
  const unknown = useGrant();
  const grant = data ?? unknown;
  const since = at ? ` Everything below is from ${new Date(at).toLocaleTimeString("en-GB")} or earlier.` : "";
  return html`
    <${Grant.Provider} value=${grant}>
      <${Bar}>${(!data || mayOpen(grant, "learners")) && html`<${Find} />`}<//>
      <${Screens} />
      ${error && html`<p id="cut-off" role="alert"><b>Cut off:</b> ${error.message}.${since} Trying again.</p>`}
      <main class=${error ? "page cut-off" : "page"}>${data && html`<${Current} />`}</main>
      <${DialogAndOutcomes} />
    <//>
  `;
}

function Frame() {
  useEvents("hashchange", "popstate", "moved");
  return isSignedOut() ? html`<${Bar} /><main><${Login} /></main>` : html`<${Console} key=${sessionStorage.token} />`;
}

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    document.querySelector("#find input")?.focus();
  }
});
watchForTokens();
keepScrollInAddress();
render(html`<${Frame} />`, document.body);
