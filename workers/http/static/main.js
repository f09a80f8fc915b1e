// Which page is shown: the overview, a learner, or the login.

import { get } from "./api.js";
import { $, setUpTheme } from "./dom.js";
import { openLearner } from "./learner.js";
import { openOverview } from "./overview.js";

const [LEARNER, TOKEN] = ["#/learners/", "#token="];
let leave = new AbortController();

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** Whatever the last page was asking the server for stops here. */
function enter(page) {
  leave.abort();
  leave = new AbortController();
  for (const id of ["login", "overview", "learner"]) $(id).hidden = id !== page;
  $("find").hidden = page === "login";
  $("sign-out").hidden = page === "login" || !sessionStorage.token;
  return leave.signal;
}

function route() {
  if (location.hash.startsWith(TOKEN)) {
    sessionStorage.token = decoded(location.hash.slice(TOKEN.length));
    history.replaceState(null, "", "#/");
  }
  if (location.hash.startsWith(LEARNER)) openLearner(decoded(location.hash.slice(LEARNER.length)), enter("learner"));
  else openOverview(enter("overview"));
}

function navigate() {
  route();
  ($("learner").hidden ? $("verdict").firstElementChild : $("learner")).focus({ preventScroll: true });
  scrollTo(0, 0);
}

function signOut() {
  sessionStorage.removeItem("token");
  enter("login");
  $("token").focus();
}

$("login").onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  try {
    await get("status");
    $("login-problem").textContent = $("token").value = "";
    navigate();
  } catch (error) {
    $("login-problem").textContent = error.status === 401 ? "That is not this server's token." : error.message;
  }
};

$("find").onsubmit = (event) => {
  event.preventDefault();
  location.hash = LEARNER + encodeURIComponent($("find-id").value.toWellFormed());
  $("find").reset();
};

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    $("find-id").focus();
  }
});

// A tab that nobody sees costs the server nothing.
document.addEventListener("visibilitychange", () => $("login").hidden && (document.hidden ? leave.abort() : route()));
addEventListener("hashchange", navigate);
addEventListener("signed-out", signOut);
$("sign-out").onclick = signOut;
setUpTheme();
route();
