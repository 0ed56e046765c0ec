// Questions and notices. Nothing changes on the broker but through `ask`.

import { button, h, patch, reload } from "./dom.js";

/** @import { Attributes, Child } from "./dom.js" */

const NOTICE_MS = 10_000;

/**
 * @typedef {object} Question
 * @property {string} title Names the target
 * @property {Child} [text] Says what will happen
 * @property {Child} [fields]
 * @property {string} verb
 * @property {boolean} [danger]
 * @property {string} [retype] What the user must type to go on
 * @property {(value: (field: string) => string) => Promise<Child>} run Answers with a notice
 */

addEventListener("hashchange", () => document.querySelector("dialog")?.close());

/** @param {Question} question */
export function ask({ title, text, fields, verb, danger, retype, run }) {
  const dialog = document.createElement("dialog");
  const failure = h("p.failure", { role: "alert" });
  const submit = h(`button.${danger ? "destroy" : "primary"}`, { type: "submit" }, verb);
  /** @param {Event} event */
  const onsubmit = async (event) => {
    const value = submitted(event);
    submit.toggleAttribute("disabled", true);
    try {
      if (retype && value("retyped").trim() !== retype) throw new Error(`Type ${retype} to go on.`);
      notify(await run(value));
      dialog.close();
      reload();
    } catch (error) {
      if (dialog.open) patch(failure, describe(error));
      else notify(describe(error));
    }
    submit.toggleAttribute("disabled", false);
  };
  // Where there is nothing to fill in, Cancel has the focus, so that a stray Enter does no harm.
  const form = h(
    "form",
    { onsubmit },
    h("h2", {}, title),
    text && h("p", {}, text),
    fields,
    retype && field(["Type ", h("b", {}, retype), " to confirm"], "retyped"),
    failure,
    h(
      "div.actions",
      {},
      button("Cancel", () => dialog.close()),
      submit,
    ),
  );
  dialog.append(form);
  dialog.setAttribute("aria-label", title);
  dialog.onclose = () => dialog.remove();
  document.body.appendChild(dialog).showModal();
}

/**
 * Keeps a form from leaving the page, and returns what reads its fields.
 * @param {Event} event
 * @returns {(field: string) => string}
 */
export function submitted(event) {
  event.preventDefault();
  const data = new FormData(event.target instanceof HTMLFormElement ? event.target : undefined);
  return (name) => String(data.get(name) ?? "");
}

/**
 * A labelled input, which is a text area if it has `rows`.
 * @param {Child} label
 * @param {string} name
 * @param {Attributes} [attributes]
 */
export function field(label, name, attributes = {}) {
  const all = { name, autocomplete: "off", spellcheck: "false", ...attributes };
  return h(
    `label.field.${name}`,
    {},
    h("span", {}, label),
    h("rows" in all ? "textarea" : "input", all),
  );
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Record<string, string>} choices Labels by value
 * @param {string} [chosen]
 */
export function choice(label, name, choices, chosen) {
  const options = Object.entries(choices).map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text),
  );
  return h(`label.field.${name}`, {}, h("span", {}, label), h("select", { name }, options));
}

/**
 * Shows a notice. One that holds a list stays until it is closed.
 * @param {Child} content
 */
function notify(content) {
  const close = h(
    "button",
    { type: "button", "aria-label": "Close", onclick: () => notice.remove() },
    "×",
  );
  /** @type {Element} */
  const notice = h("div.notice", {}, h("div", {}, content), close);
  document.getElementById("notices")?.append(notice);
  if (!notice.querySelector("ul")) setTimeout(() => notice.remove(), NOTICE_MS);
}

/**
 * An error as a sentence.
 * @param {unknown} error
 */
export function describe(error) {
  const text = (error instanceof Error ? error.message : String(error)).trim();
  return text.charAt(0).toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
}
