// The learners who are studying now. The search box for other learners is in main.js.

import { summary } from "../parts/api.js";
import { isLimited, useGrant } from "../parts/grant.js";
import { Loaded, useLoad } from "../parts/load.js";
import { html } from "../parts/preact.js";
import { Card, Empty, LearnerLink, Title } from "../parts/widgets.js";
import { number } from "../parts/words.js";
import { Learner } from "./learner.js";

const byName = new Intl.Collator("en", { numeric: true }).compare;

export function Studying() {
  const state = useLoad([], () => summary("activity"), 2);
  function people({ learners, studying_now }) {
    if (!learners.length) return html`<${Empty}>Nobody.<//>`;
    const [ids, more] = [learners.map((one) => one.user_id).sort(byName), studying_now - learners.length];
    const person = (id) => html`<li key=${id}><${LearnerLink} id=${id} /></li>`;
    return html`<ul class="people">${ids.map(person)}${more > 0 && html`<li class="muted">and ${number(more)} more</li>`}</ul>`;
  }
  const off = state.error?.status === 404 && html`<${Empty}>The learning models are off.<//>`;
  return html`
    <${Card} title="Studying now" about="learners with an event in the last five minutes">
      ${off || html`<${Loaded} state=${state}>${people}<//>`}
    <//>
  `;
}

export function Learners({ id }) {
  const grant = useGrant();
  if (id) return html`<${Learner} id=${id} />`;
  return html`
    <${Title} about="Type a learner's id into the box at the top. The / key goes there from any screen.">Learners<//>
    ${grant.scopes.includes("read") && !isLimited(grant) && html`<${Studying} />`}
  `;
}
