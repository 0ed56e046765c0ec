// Builds elements, and brings the page up to date without disturbing its reader.
//
// A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Children} Child */
/** @typedef {Child[]} Children */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onpointermove", "onpointerleave"];
/** Characters that show as nothing, or that reorder the text around them. */
const HIDDEN = /(?![\n\t]|\r\n)[\p{Cc}\p{Bidi_Control}\u200b\ufeff]/gu;

/**
 * An element, named by its tag and classes, as in `"button.danger"`.
 * @param {string} selector
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function h(selector, attributes = {}, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  const element = tag.startsWith("svg:")
    ? document.createElementNS(SVG, tag.slice(4))
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child instanceof Node) return [child];
  if (child === false || child === null || child === undefined || child === "") return [];
  const text = String(child).replace(HIDDEN, (own) => `\\u{${own.charCodeAt(0).toString(16)}}`);
  return [document.createTextNode(text)];
}

/**
 * Makes `parent` hold `content`. Elements stay where they can, and so do focus and selection.
 * @param {Node} parent
 * @param {Child} content
 */
export function patch(parent, content) {
  const [shown, wanted] = [[...parent.childNodes], nodes(content)];
  for (const [place, node] of wanted.entries()) {
    const old = shown[place];
    if (!old) parent.appendChild(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element && node instanceof Element) adopt(old, node);
    else if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
  }
  for (const extra of shown.slice(wanted.length)) extra.remove();
}

/**
 * @param {Element} old
 * @param {Element} node
 */
function adopt(old, node) {
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(node, name));
  if (old instanceof HTMLInputElement) old.checked = node.hasAttribute("checked");
  patch(old, [...node.childNodes]);
}

/** Draws the page again from what it has loaded. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** Loads the page's data again. */
export const reload = () => dispatchEvent(new Event("reload"));

/**
 * The address of a page, such as `href(["groups", name])`.
 * @param {string[]} path
 * @param {Record<string, string>} [query]
 */
export function href(path, query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${path.map(encodeURIComponent).join("/")}${search && `?${search}`}`;
}

/** @param {string} name */
export const topicLink = (name) => h("a", { href: href(["topics", name]) }, name);

/** @param {string} name */
export const groupLink = (name) => h("a", { href: href(["groups", name]) }, name);

/** @param {{id: string, topic: string}} message */
export const messageLink = ({ id, topic }) =>
  h("a.mono", { href: href(["messages"], { by: "id", topic, value: id }) }, id);

/** @typedef {"good" | "busy" | "warn" | "bad" | "plain"} Tone */

/**
 * @param {Tone} tone
 * @param {string} text
 */
export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {"" | "primary" | "danger"} [kind]
 */
export const button = (label, onclick, kind = "") =>
  h(`button.${kind}`, { type: "button", onclick }, label);

/**
 * The top of a page.
 * @param {Child} title
 * @param {Child} summary
 * @param {Child[]} actions
 */
export const heading = (title, summary, ...actions) =>
  h(
    "header",
    {},
    h("div", {}, h("h1", {}, title), h("p", {}, summary)),
    h("div.actions", {}, actions),
  );

/**
 * @param {Child} title
 * @param {Child} content
 * @param {Child[]} actions
 */
export const card = (title, content, ...actions) =>
  h(
    "section.card",
    {},
    h("div.card-head", {}, h("h2", {}, title), h("div.actions", {}, actions)),
    content,
  );

/** @typedef {{label: string, value: string, note?: Child, tone?: Tone | false, to?: string}} Tile */

/** @param {Tile[]} all */
export const tiles = (all) =>
  h(
    "div.tiles",
    {},
    all.map(({ label, value, note, tone, to }) =>
      h(
        `${to ? "a" : "div"}.tile.${tone || ""}`,
        { href: to },
        h("span", {}, label),
        h("strong", {}, value),
        h("small", {}, note),
      ),
    ),
  );

/**
 * Labels with their values. Those without a value are left out.
 * @param {[string, Child][]} pairs
 */
export const facts = (pairs) =>
  h(
    "dl.facts",
    {},
    pairs
      .filter(([, value]) => value)
      .map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );
