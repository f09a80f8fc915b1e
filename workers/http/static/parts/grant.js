// What the token allows, and so which screens it can open.

import { createContext, useContext } from "./preact.js";

export const Grant = createContext({ scopes: [], user_id: null, groups: null });
export const useGrant = () => useContext(Grant);
export const useScope = (scope) => useGrant().scopes.includes(scope);
export const isLimited = ({ user_id, groups }) => user_id !== null || groups !== null;

/** Whether the token may read the user's events, or erase them. A group's token reads only rows. */
export const coversUser = (grant, id) => !isLimited(grant) || grant.user_id === id;

const reads = ({ scopes }) => scopes.includes("read");
const operates = ({ scopes }) => scopes.includes("operate");
const OPENS = {
  events: (grant) => reads(grant) && coversUser(grant, grant.user_id ?? ""),
  tables: reads,
  groups: (grant) => reads(grant) && (!isLimited(grant) || grant.groups?.length > 0),
  learners(grant, id) {
    const acts = operates(grant) || grant.scopes.includes("erase");
    return (reads(grant) && grant.groups?.length > 0) || ((reads(grant) || acts) && coversUser(grant, id));
  },
};

export const mayOpen = (grant, screen, id = "") => (Object.hasOwn(OPENS, screen) ? OPENS[screen] : operates)(grant, id);

/** The first screen, and id, that the token may open. Undefined if it may open none. */
export function startScreen(grant) {
  const own = grant.user_id === null ? [] : [["learners", grant.user_id]];
  const groups = (grant.groups ?? []).map((claim) => ["groups", claim]);
  return [[""], ...groups, ...own, ["learners"], ["tables"]].find((one) => mayOpen(grant, ...one));
}
