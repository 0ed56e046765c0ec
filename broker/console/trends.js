// The charts that the broker, a topic and a group have in common, and the span that they cover.

import { call, ifAllowed } from "./api.js";
import { chart } from "./chart.js";
import { h, reload } from "./dom.js";
import { rate, short } from "./format.js";

/** @import { Window } from "./chart.js" */

const SPANS = { "10 min": 600_000, "2 hours": 7_200_000, "24 hours": 86_400_000 };
/** A young broker's charts cover its life so far, but no less than this. */
const SPAN_MIN_MS = 60_000;

let spanMs = SPANS["10 min"];

/**
 * @param {{topic?: string, group?: string}} subject
 * @returns {Promise<Window | null>}
 */
export async function loadTrend(subject) {
  const trend = await ifAllowed(call("Admin/GetTrend", { ...subject, spanMs }));
  if (!trend) return null;
  const [first, last] = [trend.samples[0], trend.samples.at(-1)];
  const toMs = Number(last?.timeMs ?? trend.nowMs);
  const fromMs = Math.min(Number(first?.timeMs ?? toMs), toMs - SPAN_MIN_MS);
  return { samples: trend.samples, fromMs, toMs };
}

export function spanPicker() {
  const choices = Object.entries(SPANS).map(([label, ms]) => {
    const onclick = () => {
      spanMs = ms;
      reload();
    };
    return h("button", { type: "button", "aria-pressed": String(ms === spanMs), onclick }, label);
  });
  return h("div.segments", { role: "group", "aria-label": "Span of the charts" }, choices);
}

/** @param {Window} window */
export const flowCharts = (window) => [
  chart(
    "Messages",
    window,
    [
      { label: "Sent", colour: "blue", value: (sample) => sample.flow?.sentRate },
      { label: "Acked", colour: "green", value: (sample) => sample.flow?.ackedRate },
      { label: "Failed", colour: "red", value: (sample) => sample.flow?.failedRate },
    ],
    rate,
  ),
  chart(
    "Lag",
    window,
    [{ label: "Unacked", colour: "amber", value: (sample) => sample.flow?.lag }],
    short,
  ),
];
