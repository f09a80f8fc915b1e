// Building the page. Strings only ever become text nodes, so nothing that a user sent is read as markup.

const SVG = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "title"]);
const HANDLERS = ["onclick", "onkeydown", "onpointerover", "onsubmit"];

export const $ = (id) => document.getElementById(id);

const nodes = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : new Text(child)));

/** `h("a.class", {href}, ...children)` */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

/** Change only what differs, so that focus and selection outlast a refresh. `data-key` names what an element stands for. */
export function show(parent, ...children) {
  const hadFocus = parent.contains(document.activeElement);
  patch(parent, nodes(children));
  if (hadFocus && document.activeElement === document.body) parent.closest("[tabindex]")?.focus({ preventScroll: true });
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patch(parent, wanted) {
  const old = Map.groupBy(parent.childNodes, identity);
  const kept = wanted.map((node) => update(old.get(identity(node))?.shift(), node));
  for (const node of [...old.values()].flat()) node.remove();
  kept.forEach((node, index) => parent.childNodes[index] === node || parent.insertBefore(node, parent.childNodes[index] ?? null));
}

function update(node, wanted) {
  if (!node) return wanted;
  if (node instanceof Text) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "aria-disabled") node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  for (const name of HANDLERS) node[name] = wanted[name];
  patch(node, [...wanted.childNodes]);
  return node;
}

/** The server's messages quote commands in backticks. */
export const sentence = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

export function setUpTheme() {
  const root = document.documentElement;
  if (localStorage.theme) root.dataset.theme = localStorage.theme;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const dark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  const label = (system.onchange = () => ($("theme").textContent = dark() ? "Light theme" : "Dark theme"));
  $("theme").onclick = () => {
    localStorage.theme = root.dataset.theme = dark() ? "light" : "dark";
    label();
  };
  label();
}
