// One topic: its traffic, its readers and its queues.

import { call, ifAllowed, listGroups } from "../api.js";
import { button, card, facts, h, heading, href, tiles } from "../dom.js";
import { bytes, count, duration, plural, rate } from "../format.js";
import { figure, table } from "../table.js";
import { flowCharts, loadTrend, spanPicker } from "../trends.js";
import { deleteTopic, purgeTopic, send } from "./actions.js";
import { groupTable, standing } from "./lists.js";
import { PAGE_MESSAGES } from "./search.js";

/** @import { Page } from "../main.js" */

/** With more readers than this, one list of all groups is cheaper than a call for each. */
const SINGLE_GROUPS_MAX = 6;

/** @type {Page} */
export async function topicPage({ name }) {
  const [topic, trend] = await Promise.all([
    call("Admin/GetTopic", { name }),
    loadTrend({ topic: name }),
  ]);
  const all =
    topic.groups.length > SINGLE_GROUPS_MAX
      ? await listGroups()
      : await Promise.all(topic.groups.map((name) => ifAllowed(call("Admin/GetGroup", { name }))));
  const readers = all.flatMap((group) => {
    const subscriptions = group?.subscriptions.filter((own) => own.topic === name) ?? [];
    return group && subscriptions.length > 0 ? [standing({ ...group, subscriptions })] : [];
  });
  const { ttlMs, deadLetterExpired, dedupWindowMs } = topic.settings;
  const { retentionMs, maxAgeMs, maxBytes, quotaBytes } = topic.retention;
  const limits = [
    maxAgeMs && `after ${duration(maxAgeMs)}`,
    maxBytes && `beyond ${bytes(maxBytes)}`,
  ];

  return () => [
    heading(
      name,
      `Topic with ${plural(topic.settings.queues, "queue")}`,
      trend && spanPicker(),
      button("Purge", () => purgeTopic(topic), "danger"),
      button("Delete", () => deleteTopic(topic), "danger"),
      button("Send a message", () => send(name), "primary"),
    ),
    tiles([
      { label: "Sent", value: rate(topic.sendRate), note: `${count(topic.sent)} in all` },
      {
        label: "Messages",
        value: count(topic.messages),
        note: bytes(topic.storedBytes) + (quotaBytes ? ` of a ${bytes(quotaBytes)} quota` : ""),
      },
      {
        label: "Pending timers",
        value: count(topic.pendingTimers),
        to: href(["timers"], { topic: name }),
      },
      {
        label: "Open transactions",
        value: count(topic.openTransactions),
        to: href(["transactions"], { topic: name }),
      },
    ]),
    trend && h("div.charts", {}, flowCharts(trend)),
    card("Groups", groupTable(readers, { size: 10, empty: "No group reads this topic." })),
    card("Queues", queues(topic)),
    card(
      "Settings",
      facts([
        [
          "Finished messages stay",
          Number(retentionMs) < 2 ** 63 ? `for ${duration(retentionMs)}` : "while there is room",
        ],
        ["Unread messages are dropped", limits.filter(Boolean).join(" or ") || "never"],
        ["Dropped unread so far", Number(topic.droppedUnread) > 0 && count(topic.droppedUnread)],
        ["Messages expire", Number(ttlMs) ? `after ${duration(ttlMs)}` : "never"],
        ["Expired messages", deadLetterExpired ? "become dead letters" : "are counted"],
        [
          "Repeated Remoting sends",
          Number(dedupWindowMs) ? `are dropped for ${duration(dedupWindowMs)}` : "are stored",
        ],
      ]),
    ),
  ];
}

/** @param {Topic} topic */
function queues({ name, queues }) {
  /** @type {(label: string, queue: number, offset: number) => Node} */
  const link = (label, queue, offset) => {
    const query = { by: "offset", topic: name, queue: String(queue), value: String(offset) };
    return h("a", { href: href(["messages"], query) }, label);
  };
  /** @param {Topic["queues"][0]} range */
  const browse = ({ queue, lowOffset, endOffset }) =>
    lowOffset !== endOffset && [
      link("Oldest", queue, Number(lowOffset)),
      " · ",
      link("Newest", queue, Math.max(Number(lowOffset), Number(endOffset) - PAGE_MESSAGES)),
    ];
  return table(
    "queues",
    queues,
    [
      { label: "Queue", cell: (own) => own.queue },
      figure("Messages", (own) => Number(own.endOffset) - Number(own.lowOffset)),
      { label: "First offset", kind: "figure", cell: (own) => count(own.lowOffset) },
      { label: "Next offset", kind: "figure", cell: (own) => count(own.endOffset) },
      { label: "Browse", kind: "wide", cell: browse },
    ],
    { size: 16 },
  );
}
