// The first page: is anything wrong, and since when?

import { listGroups } from "../api.js";
import { chart } from "../chart.js";
import { card, h, heading, href, tiles } from "../dom.js";
import { bytes, count, duration, latency, plural, rate, sum } from "../format.js";
import { flowCharts, loadTrend, spanPicker } from "../trends.js";
import { groupTable, standing } from "./lists.js";

/** @import { Tile } from "../dom.js" */
/** @import { Page } from "../main.js" */
/** @import { Window } from "../chart.js" */

/** @type {Page} */
export async function overviewPage(route) {
  const [status, trend, listed] = await Promise.all([route.status, loadTrend({}), listGroups()]);
  const groups = listed.map(standing);
  const troubled = groups
    .filter((own) => own.trouble > 0)
    .sort((one, other) => other.oldestMs - one.oldestMs);
  const oldestMs = groups.reduce((most, own) => Math.max(most, own.oldestMs), 0);
  const letters = sum(groups, (own) => own.group.deadLetters);
  const last = trend?.samples.at(-1);
  const parked = Number(status?.parkedTransactions ?? 0);
  const overdue = Number(status?.overdueTransactions ?? 0);
  const flush = status?.syncFlush
    ? "once they are on disk"
    : "before they are on disk (--flush async)";

  const figures = [
    {
      label: "Sent",
      value: rate(last?.flow?.sentRate ?? 0),
      note: `${bytes(last?.sentBytesRate ?? 0)}/s`,
    },
    {
      label: "Acked",
      value: rate(sum(groups, (own) => own.group.ackRate)),
      note: plural(
        sum(groups, (own) => own.members),
        "member",
      ),
    },
    {
      label: "Lag",
      value: count(sum(groups, (own) => own.lag)),
      note: oldestMs ? `oldest ${duration(oldestMs)}` : "nothing waits",
      to: href(["groups"]),
    },
  ];
  const inLetters = plural(groups.filter((own) => Number(own.group.deadLetters)).length, "group");
  return () => [
    heading(
      "Overview",
      [location.host, status && ` confirms sends ${flush}.`],
      trend && spanPicker(),
    ),
    h(
      "p.banner.bad",
      {},
      status?.disk.full &&
        "The disk is full, so sends are refused. Let the groups catch up, purge a topic, or add space.",
    ),
    h(
      "p.banner.warn",
      {},
      parked > 0 && [
        h(
          "a",
          { href: href(["transactions"], { parked: "yes" }) },
          plural(parked, "parked transaction"),
        ),
        ": no producer answered the checks, so the decision is yours.",
      ],
    ),
    h(
      "p.banner.warn",
      {},
      overdue > 0 && [
        h("a", { href: href(["transactions"]) }, plural(overdue, "open transaction")),
        ": a check is overdue, as no producer of the group is connected to be asked.",
      ],
    ),
    tiles([
      ...figures.slice(trend ? 0 : 1),
      {
        label: "Dead letters",
        value: count(letters),
        note: letters > 0 && `in ${inLetters}`,
        tone: letters > 0 && "warn",
        to: href(["letters"]),
      },
      ...(status ? [diskTile(status.disk)] : []),
    ]),
    card(
      "Groups that need attention",
      groupTable(troubled, {
        size: 5,
        empty: groups.length ? "None. Every group keeps up." : "There are no groups yet.",
      }),
    ),
    trend && h("div.charts", {}, flowCharts(trend), brokerCharts(trend)),
  ];
}

/**
 * @param {BrokerStatus["disk"]} disk
 * @returns {Tile}
 */
const diskTile = ({ storedBytes, freeBytes, short, full }) => ({
  label: "Disk",
  value: bytes(storedBytes),
  note: `${bytes(freeBytes)} free${short || full ? ", short of room" : ""}`,
  tone: full ? "bad" : short && "warn",
});

/** @param {Window} trend */
const brokerCharts = (trend) => [
  chart(
    "Latency, 99th percentile",
    trend,
    [
      { label: "Send", colour: "blue", value: (sample) => sample.sendP99Us },
      { label: "Disk sync", colour: "green", value: (sample) => sample.syncP99Us },
    ],
    latency,
  ),
  chart(
    "Disk",
    trend,
    [
      { label: "Stored", colour: "violet", value: (sample) => sample.storedBytes },
      { label: "Free", colour: "", value: (sample) => sample.freeBytes },
    ],
    bytes,
    1024,
  ),
];
