// The OpenAPI document as a page, on which each operation can be tried.

import { authorization } from "./api.js";
import { $, h, sentence, setUpTheme, show } from "./dom.js";

const TONES = { get: "good", post: "accent", delete: "bad" };
const SHOWN_CHARACTERS = 20_000;
const schema = await (await fetch("openapi.json")).json();

/** Without `$ref` and without the alternative of null. */
function plain(type) {
  if (type.$ref) return schema.components.schemas[type.$ref.split("/").pop()];
  return type.anyOf ? { ...plain(type.anyOf[0]), ...type } : type;
}

function about(type, description = type.description) {
  const range = type.maximum <= 1e6 && `${type.minimum} to ${type.maximum}`;
  const usual = type.default != null && `default ${JSON.stringify(type.default)}`;
  return sentence([[plain(type).type, range, usual].filter(Boolean).join(", "), description].filter(Boolean).join(". "));
}

function parameter({ name, in: place, required, schema: type, description }) {
  const input = h("input", { name, "data-in": place, required: required && "", autocomplete: "off" });
  return h("label.field", {}, h("code", {}, name), input, h("small", {}, `${place}, `, about(type, description)));
}

function body({ schema: type, example }) {
  const fields = Object.entries(plain(type).properties ?? {});
  const sample = example ?? Object.fromEntries(fields.filter(([, one]) => one.examples).map(([name, one]) => [name, one.examples[0]]));
  const text = JSON.stringify(sample, null, 2);
  const notes = fields.map(([name, one]) => h("small", {}, h("code", {}, name), ": ", about(one)));
  return h("label.field", {}, "Body", h("textarea", { rows: text.split("\n").length + 1, spellcheck: "false" }, text), notes);
}

const running = new WeakMap();

async function send(form, method, template) {
  const given = (place) => [...form.querySelectorAll(`[data-in=${place}]`)].filter((one) => one.value).map((one) => [one.name, one.value]);
  const path = given("path").reduce((text, [name, value]) => text.replace(`{${name}}`, encodeURIComponent(value)), template);
  const headers = { ...authorization(), "Content-Type": "application/json", ...Object.fromEntries(given("header")) };
  running.get(form)?.abort();
  const { signal } = running.set(form, new AbortController()).get(form);
  const options = { method, headers, signal, body: form.querySelector("textarea")?.value };
  const response = await fetch(`.${path}?${new URLSearchParams(given("query"))}`, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let text = "", read; !(read = await reader.read()).done; ) {
    text = (text + read.value).slice(-SHOWN_CHARACTERS);
    show(form.querySelector("pre"), `${response.status} ${response.statusText}\n\n${text}`);
  }
}

function operation({ path, method, summary, description, parameters = [], requestBody, responses }) {
  function onsubmit(event) {
    event.preventDefault();
    send(event.target, method.toUpperCase(), path).catch((error) => show(event.target.querySelector("pre"), error.message));
  }
  const answers = Object.entries(responses).map(([status, one]) => h("li", {}, h("code", {}, status), " ", sentence(one.description)));
  return h(
    "details.card", {},
    h("summary", {}, h(`span.pill.${TONES[method]}`, {}, method.toUpperCase()), h("code", {}, path), h("span.muted", {}, summary)),
    h("form", { onsubmit },
      h("p", {}, sentence(description)),
      parameters.map(parameter),
      requestBody && body(requestBody.content["application/json"]),
      h("ul.muted", {}, answers),
      h("button.primary", {}, "Send"),
      h("pre", { tabindex: 0, role: "status" })),
  );
}

const operations = Object.entries(schema.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, one]) => ({ path, method, ...one })));
show($("operations"), [...Map.groupBy(operations, (one) => one.tags[0])].map(([tag, group]) => [h("h2", {}, tag), group.map(operation)]));
$("token").value = sessionStorage.token ?? "";
$("token").oninput = () => (sessionStorage.token = $("token").value.trim());
setUpTheme();
