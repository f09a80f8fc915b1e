import { html } from "../parts/preact.js";
import { Title } from "../parts/widgets.js";

export const Inbox = () => html`<${Title}>Inbox<//>`;
