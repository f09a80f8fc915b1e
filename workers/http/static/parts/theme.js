// The theme follows the system until the user chooses one.

import { announce, html, useEvents } from "./preact.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;

function apply() {
  root.dataset.theme = localStorage.theme ?? (system.matches ? "dark" : "light");
  announce("themed");
}

system.addEventListener("change", apply);
apply();

export function ThemeButton() {
  useEvents("themed");
  const other = root.dataset.theme === "dark" ? "light" : "dark";
  const choose = () => {
    localStorage.theme = other;
    apply();
  };
  return html`<button type="button" class="quiet" onClick=${choose}>${other === "dark" ? "Dark" : "Light"} theme</button>`;
}
