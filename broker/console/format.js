// Numbers, sizes and times as people read them. Times are in the browser's zone.

import { h } from "./dom.js";

/** @typedef {number | string} Figure */

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
/** @type {[string, number][]} */
const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["m", 60_000],
  ["s", 1000],
  ["ms", 1],
];

/** How far the broker's clock is ahead of the browser's. */
let skewMs = 0;

/** @param {Figure} brokerMs */
export function setClock(brokerMs) {
  skewMs = Number(brokerMs) - Date.now();
}

export const now = () => Date.now() + skewMs;

/** @param {Figure} figure */
export const count = (figure) => WHOLE.format(Number(figure));

/** @param {Figure} figure */
export const short = (figure) => SHORT.format(Number(figure));

/** @param {number} perSecond */
export const rate = (perSecond) => `${short(perSecond)}/s`;

/**
 * @param {Figure} figure
 * @param {string} noun
 */
export const plural = (figure, noun) =>
  `${count(figure)} ${noun}${Number(figure) === 1 ? "" : "s"}`;

/** @param {Figure} figure */
export function bytes(figure) {
  const power = Math.min(Math.floor(Math.log2(Math.max(Number(figure), 1)) / 10), 5);
  const value = Number(figure) / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${Number(value.toFixed(value < 100 && power > 0 ? 1 : 0))} ${unit}`;
}

/** @param {number} us */
export function latency(us) {
  if (us < 1000) return `${Math.round(us)} µs`;
  return us < 1e6 ? `${short(us / 1000)} ms` : `${short(us / 1e6)} s`;
}

/**
 * The two largest units, as in `3m 20s`.
 * @param {Figure} figure
 */
export function duration(figure) {
  const ms = Math.max(Number(figure), 0);
  const first = UNITS.findIndex(([, size]) => ms >= size);
  const parts = UNITS.slice(first, first === 3 ? 4 : first + 2).map(([unit, size], place) => {
    const value = Math.floor((place ? ms % (UNITS[first]?.[1] ?? 1) : ms) / size);
    return value ? `${value}${unit}` : "";
  });
  return parts.join(" ").trim() || "0s";
}

/**
 * Milliseconds from text such as `1h 30m`.
 * @param {string} text
 */
export function parseDuration(text) {
  const part = /(\d+(?:\.\d+)?)\s*(ms|[dhms])\s*/g;
  if (!text.trim() || text.trim().replace(part, "")) {
    throw new Error(`"${text}" is not a duration; write one such as 30s, 10m or 2h.`);
  }
  const sizes = new Map(UNITS);
  const parts = [...text.matchAll(part)];
  return Math.round(sum(parts, ([, value, unit = ""]) => Number(value) * (sizes.get(unit) ?? 0)));
}

/**
 * A time from text such as `10m ago` or `2030-05-17 09:30`.
 * @param {string} text
 */
export function parseTime(text) {
  const [, span] = text.trim().match(/^(.*)\sago$/) ?? [];
  if (span) return Math.max(Math.round(now() - parseDuration(span)), 0);
  const dated = text.trim().match(/^(\d{4}-\d\d-\d\d)(?:[ T](.+))?$/);
  const ms = dated ? Date.parse(`${dated[1]}T${dated[2] ?? "00:00"}`) : Number.NaN;
  if (ms >= 0) return ms;
  throw new Error(`"${text}" is not a time; write one such as 10m ago or 2030-05-17 09:30.`);
}

/**
 * As in `2030-05-17 09:30:00`.
 * @param {Figure} figure
 */
export function time(figure) {
  const ms = Number(figure);
  const local = new Date(ms - new Date(ms).getTimezoneOffset() * 60_000);
  return local.toISOString().slice(0, 19).replace("T", " ");
}

/**
 * As in `3m ago`, with the exact time on hover.
 * @param {Figure} figure
 */
export function relative(figure) {
  const ahead = Number(figure) - now();
  const span = duration(Math.abs(ahead));
  const text = Math.abs(ahead) < 1000 ? "now" : ahead > 0 ? `in ${span}` : `${span} ago`;
  return h("time", { title: time(figure) }, text);
}

/**
 * `FATE_DEAD_LETTERED` as `Dead lettered`.
 * @param {string} name
 * @param {string} prefix
 */
export function word(name, prefix) {
  const words = name.slice(prefix.length).replaceAll("_", " ");
  return words.charAt(0) + words.slice(1).toLowerCase();
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => Figure} figure
 */
export const sum = (items, figure) => items.reduce((total, own) => total + Number(figure(own)), 0);
