// Signing in and out. Signing in keeps the URL, so a shared link opens once a token is given.

import { forgetActions } from "./action.js";
import { probe } from "./api.js";
import { decoded } from "./place.js";
import { announce, html, useEffect, useState } from "./preact.js";

const TOKEN = "#token=";
let refusal = null; // While signed out: why the server refused the last token, or "".

export const isSignedOut = () => refusal !== null;

function signIn(token) {
  sessionStorage.token = token;
  refusal = null;
  announce("moved");
}

function signOut(why) {
  refusal = why ?? "";
  sessionStorage.removeItem("token");
  forgetActions();
  document.title = "Projections";
  announce("moved");
}

export function leave() {
  history.replaceState(null, "", "#/");
  signOut();
}

/**
 * Signs in with a `#token=` link, as `projections up` prints. If it was pasted over a shared link, that link opens.
 * Both URLs come from the event, because `location` may have changed again before the event is delivered.
 */
function takeTokenFromAddress({ oldURL, newURL }) {
  const { hash } = new URL(newURL);
  if (!hash.startsWith(TOKEN)) return;
  if (location.hash === hash) history.replaceState(null, "", (isSignedOut() && new URL(oldURL).hash) || "#/");
  signIn(decoded(hash.slice(TOKEN.length)));
}

export function watchForTokens() {
  addEventListener("hashchange", takeTokenFromAddress);
  addEventListener("signed-out", ({ detail }) => signOut(detail));
  takeTokenFromAddress({ newURL: location.href });
}

const explained = (why) =>
  why.startsWith("the token") ? `T${why.slice(1)}. Give another.` : why && "That token is not this server's.";

export function Login() {
  const [problem, setProblem] = useState();
  useEffect(() => document.querySelector("#token").focus(), []);
  function onSubmit(event) {
    event.preventDefault();
    const token = new FormData(event.currentTarget).get("token").trim();
    sessionStorage.token = token;
    probe("token").then(
      () => signIn(token),
      (error) => setProblem(error.status === 401 ? explained(error.message) : error.message),
    );
  }
  return html`
    <form id="login" class="card" onSubmit=${onSubmit}>
      <h1>Sign in</h1>
      <p class="muted">Give the server's <code>API_TOKEN</code>, or a token from <code>projections token</code>.</p>
      <label for="token">API token</label>
      <input id="token" name="token" type="password" autocomplete="current-password" required />
      <p class="bad" role="alert">${problem ?? explained(refusal ?? "")}</p>
      <button class="primary">Sign in</button>
    </form>
  `;
}
