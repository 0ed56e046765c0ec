// A table that sorts, filters and pages in the browser, and so draws only the rows that are seen.

import { h, redraw } from "./dom.js";
import { count } from "./format.js";

/** @import { Child } from "./dom.js" */

/**
 * @template Row
 * @typedef {object} Column
 * @property {Child} label
 * @property {(row: Row) => Child} cell
 * @property {(row: Row) => number | string} [sort] Numbers sort from the largest
 * @property {"figure" | "buttons" | "tick" | "wide"} [kind]
 */

/** @typedef {{filter: string, sorted: number, reversed: boolean, page: number}} View */

/**
 * How the reader has set each table of this page.
 * @type {Map<string, View>}
 */
const views = new Map();
addEventListener("hashchange", () => views.clear());

/**
 * @template Row
 * @param {string} name Unique on its page
 * @param {Row[]} all
 * @param {Column<Row>[]} columns
 * @param {{empty?: Child, text?: (row: Row) => string, sorted?: number, size?: number}} [options]
 *   With `text` it has a filter
 */
export function table(name, all, columns, { empty, text, sorted = -1, size = 50 } = {}) {
  const view = views.get(name) ?? { filter: "", sorted, reversed: false, page: 0 };
  views.set(name, view);
  if (all.length === 0) return h("p.empty", {}, empty);
  /** @param {Partial<View>} change */
  const set = (change) => {
    Object.assign(view, { page: 0 }, change);
    redraw();
  };

  const wanted = view.filter.trim().toLowerCase();
  const key = columns[view.sorted]?.sort;
  const rows = all
    .filter((row) => !wanted || text?.(row).toLowerCase().includes(wanted))
    .map((row) => ({ row, key: key?.(row) ?? 0 }))
    .sort((one, other) => compare(one.key, other.key) * (view.reversed ? -1 : 1));
  const page = Math.max(Math.min(view.page, Math.ceil(rows.length / size) - 1), 0);
  const [from, until] = [page * size, Math.min((page + 1) * size, rows.length)];

  const head = columns.map(({ label, sort, kind = "" }, place) => {
    const descends = (typeof (all[0] && sort?.(all[0])) === "number") !== view.reversed;
    const order = place === view.sorted && (descends ? "descending" : "ascending");
    const onclick = () => set({ sorted: place, reversed: place === view.sorted && !view.reversed });
    const title = sort ? h("button", { type: "button", onclick }, label) : label;
    return h(`th.${kind}`, { scope: "col", "aria-sort": order }, title);
  });
  const body = rows.slice(from, until).map(({ row }) =>
    h(
      "tr",
      {},
      columns.map(({ cell, kind = "" }) => dataCell(kind, cell(row))),
    ),
  );
  /** @param {Event} event */
  const oninput = ({ target }) =>
    target instanceof HTMLInputElement && set({ filter: target.value });
  /** @type {(label: string, to: number, disabled: boolean) => Child} */
  const turn = (label, to, disabled) =>
    h("button", { type: "button", disabled, onclick: () => set({ page: to }) }, label);
  return h(
    "div.table",
    {},
    text &&
      h("input", {
        type: "search",
        placeholder: "Filter",
        "aria-label": `Filter ${name}`,
        oninput,
      }),
    h(
      "div.scroll",
      {},
      h("table", { "aria-label": name }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)),
    ),
    rows.length === 0 && h("p.empty", {}, "Nothing matches the filter."),
    rows.length > size &&
      h(
        "div.pager",
        {},
        `${count(from + 1)}–${count(until)} of ${count(rows.length)}`,
        turn("Previous", page - 1, page === 0),
        turn("Next", page + 1, until === rows.length),
      ),
  );
}

/**
 * A cell whose text, if it is long enough to be cut short, shows whole on hover.
 * @param {string} kind
 * @param {Child} content
 */
function dataCell(kind, content) {
  const cell = h(`td.${kind}`, {}, content);
  if (kind !== "buttons" && cell.textContent.length > 32)
    cell.setAttribute("title", cell.textContent);
  return cell;
}

/**
 * A sortable column of figures, in which a zero stays in the background.
 * @template Row
 * @param {string} label
 * @param {(row: Row) => number | Long} value
 * @param {(value: number, row: Row) => Child} [show]
 * @returns {Column<Row>}
 */
export function figure(label, value, show = count) {
  /** @param {Row} row */
  const sort = (row) => Number(value(row));
  /** @param {Row} row */
  const cell = (row) => (sort(row) ? show(sort(row), row) : h("span.faint", {}, "–"));
  return { label, kind: "figure", sort, cell };
}

/**
 * @param {number | string} one
 * @param {number | string} other
 */
function compare(one, other) {
  if (typeof one === "number" && typeof other === "number") return other - one;
  return one < other ? -1 : Number(one > other);
}
