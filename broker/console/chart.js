// A chart of figures over time. The pointer marks the same moment in every chart of a page.

import { h, redraw } from "./dom.js";
import { time } from "./format.js";

/**
 * @typedef {object} Line
 * @property {string} label
 * @property {string} colour With none it is only in the legend, and does not set the scale
 * @property {(sample: Sample) => number | Long | undefined} value
 */
/** @typedef {{samples: Sample[], fromMs: number, toMs: number}} Window */

const MINUTE_MS = 60_000;
const TICK_MINUTES = [0.5, 1, 2, 5, 15, 30, 60, 120, 240, 360];

/**
 * How far along the time axis the pointer is, from 0 to 1.
 * @type {number | undefined}
 */
let pointer;
addEventListener("hashchange", () => {
  pointer = undefined;
});

/**
 * @param {string} title
 * @param {Window} window
 * @param {Line[]} lines
 * @param {(value: number) => string} format
 * @param {number} [base] 1024 for bytes, so that the axis has round sizes
 */
export function chart(title, { samples, fromMs, toMs }, lines, format, base = 1000) {
  /** @param {Long | number} ms */
  const x = (ms) => (100 * (Number(ms) - fromMs)) / (toMs - fromMs);
  const drawn = lines.filter((line) => line.colour);
  const values = drawn.flatMap((line) => samples.map((own) => Number(line.value(own) ?? 0)));
  const top = ceiling(Math.max(1, ...values), base);
  const marked =
    pointer === undefined ? undefined : nearest(samples, fromMs + pointer * (toMs - fromMs));
  const shown = marked ?? samples.at(-1);

  const legend = lines.map((line) => {
    const value = shown && line.value(shown);
    const figure = value === undefined ? "–" : format(Number(value));
    return h(`span.key.${line.colour}`, {}, line.label, h("b", {}, figure));
  });
  const grid = [0, 0.5, 1].map((share) => {
    const y = `${100 - 100 * share}%`;
    return [
      h("svg:line.rule", { x1: 0, x2: "100%", y1: y, y2: y }),
      h("svg:text.level", { x: -8, y, dy: 4 }, share ? format(top * share) : "0"),
    ];
  });
  const times = ticks(fromMs, toMs).map(([ms, label]) =>
    h("svg:text.moment", { x: `${x(ms)}%`, y: "100%", dy: 18 }, label),
  );
  const paths = drawn.map((line, place) =>
    stretches(samples, line).map((points) => {
      const spots = points.map(([ms, value]) => [x(ms), 100 - (100 * value) / top]);
      const trace = `M${spots.map((spot) => spot.map((own) => own.toFixed(2))).join("L")}h0`;
      const floor = `V100H${spots[0]?.[0]}Z`;
      return [
        place === 0 && h(`svg:path.area.${line.colour}`, { d: trace + floor }),
        h(`svg:path.trace.${line.colour}`, { d: trace }),
      ];
    }),
  );
  const markX = marked && `${x(marked.timeMs)}%`;
  return h(
    "figure.card.chart",
    {},
    h(
      "figcaption",
      {},
      h("h2", {}, title, marked && h("small", {}, time(marked.timeMs).slice(11))),
      h("div.legend", {}, legend),
    ),
    h(
      "svg:svg.plot",
      { role: "img", "aria-label": title, onpointermove: point, onpointerleave: point },
      grid,
      times,
      h("svg:svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, paths.reverse()),
      markX && h("svg:line.mark", { x1: markX, x2: markX, y1: 0, y2: "100%" }),
    ),
  );
}

/** @param {Event} event */
function point(event) {
  if (!(event instanceof PointerEvent && event.currentTarget instanceof Element)) return;
  const { left, width } = event.currentTarget.getBoundingClientRect();
  pointer = event.type === "pointerleave" ? undefined : (event.clientX - left) / width;
  redraw();
}

/**
 * @param {Sample[]} samples
 * @param {number} ms
 */
function nearest(samples, ms) {
  /** @param {Sample} sample */
  const distance = (sample) => Math.abs(Number(sample.timeMs) - ms);
  return samples.toSorted((one, other) => distance(one) - distance(other))[0];
}

/**
 * The runs of samples that have a value, as times and values.
 * @param {Sample[]} samples
 * @param {Line} line
 */
function stretches(samples, line) {
  /** @type {[number, number][][]} */
  const all = [[]];
  for (const sample of samples) {
    const value = line.value(sample);
    if (value === undefined) all.push([]);
    else all.at(-1)?.push([Number(sample.timeMs), Number(value)]);
  }
  return all.filter((points) => points.length > 0);
}

/**
 * The least round figure above `value` whose half is round too.
 * @param {number} value
 * @param {number} base
 */
function ceiling(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const steps = [1, 10, 100].flatMap((tens) => [2, 3, 4, 6, 8, 10].map((step) => step * tens));
  const fits = steps.find((step) => step < 1000 && step * unit >= value && step * unit !== 3);
  return unit * (fits ?? base);
}

/**
 * Round local times, with their labels.
 * @param {number} fromMs
 * @param {number} toMs
 */
function ticks(fromMs, toMs) {
  const stepMs =
    MINUTE_MS * (TICK_MINUTES.find((own) => own * MINUTE_MS * 6 > toMs - fromMs) ?? 720);
  const zoneMs = new Date(toMs).getTimezoneOffset() * MINUTE_MS;
  const marginMs = (toMs - fromMs) / 40;
  /** @type {[number, string][]} */
  const all = [];
  const firstMs = Math.ceil((fromMs + marginMs - zoneMs) / stepMs) * stepMs + zoneMs;
  for (let ms = firstMs; ms < toMs - marginMs; ms += stepMs) {
    all.push([ms, time(ms).slice(11, stepMs < MINUTE_MS ? 19 : 16)]);
  }
  return all;
}
