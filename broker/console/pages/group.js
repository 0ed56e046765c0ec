// One group: whether it is behind, why, and who holds what.

import { call, ifAllowed } from "../api.js";
import {
  badge,
  button,
  card,
  facts,
  h,
  heading,
  href,
  messageLink,
  tiles,
  topicLink,
} from "../dom.js";
import { count, duration, now, plural, rate, relative, sum } from "../format.js";
import { figure, table } from "../table.js";
import { flowCharts, loadTrend, spanPicker } from "../trends.js";
import { deleteGroup, seek } from "./actions.js";
import { standing } from "./lists.js";

/** @import { Page } from "../main.js" */

/** @type {Record<string, string>} */
const ORDERS = {
  ORDER_KEY: "in order by key",
  ORDER_QUEUE: "in order by queue",
  ORDER_NONE: "in any order",
};

/** @type {Page} */
export async function groupPage({ name, query }) {
  const [group, trend] = await Promise.all([
    call("Admin/GetGroup", { name }),
    loadTrend({ group: name }),
  ]);
  const all = group.subscriptions;
  const chosen =
    all.find(
      (own) => own.topic === query.get("topic") && own.member === (query.get("member") ?? ""),
    ) ?? all.toSorted((one, other) => Number(other.oldestAgeMs) - Number(one.oldestAgeMs))[0];
  if (chosen && all.length > 1 && !query.has("topic") && location.hash === href(["groups", name])) {
    // The details stay with this topic, whichever is furthest behind at the next refresh.
    history.replaceState(
      null,
      "",
      href(["groups", name], { topic: chosen.topic, member: chosen.member }),
    );
  }
  const request = { group: name, topic: chosen?.topic, member: chosen?.member };
  const listed = Number(chosen?.lag) > 0 && (await ifAllowed(call("Admin/ListUnacked", request)));
  const unacked = listed || { oldest: [], stuckKeys: [] };
  const { lag, atLeast, oldestMs, retrying, members, tone, state } = standing(group);
  const { order, leaseMs, maxAttempts, backoffMs } = group.settings;

  return () => [
    heading(
      [name, badge(tone, state)],
      `Group that reads ${ORDERS[order]}`,
      trend && spanPicker(),
      button("Delete", () => deleteGroup(name), "danger"),
    ),
    h("p.banner.bad", {}, all.find((own) => own.stalled)?.stalled),
    tiles([
      {
        label: "Lag",
        value: atLeast + count(lag),
        note: `${count(sum(all, (own) => own.leased))} leased`,
      },
      { label: "Oldest unacked", value: lag ? duration(oldestMs) : "–" },
      { label: "Acked", value: rate(group.ackRate), note: plural(members, "member") },
      { label: "Retrying", value: count(retrying), tone: retrying > 0 && "warn" },
      {
        label: "Dead letters",
        value: count(group.deadLetters),
        tone: Number(group.deadLetters) > 0 && "warn",
        to: href(["letters", name]),
      },
    ]),
    trend && h("div.charts", {}, flowCharts(trend)),
    card("Topics", subscriptions(name, all, chosen)),
    chosen && h("div.stack", {}, details(chosen, unacked, all.length > 1)),
    card(
      "Settings",
      facts([
        ["Lease", duration(leaseMs)],
        ["Attempts", maxAttempts ? `${maxAttempts}, then a dead letter` : "no limit"],
        ["Back-off", backoffMs.map(duration).join(", ")],
      ]),
    ),
  ];
}

/**
 * @param {string} group
 * @param {Subscription[]} all
 * @param {Subscription | undefined} chosen
 */
function subscriptions(group, all, chosen) {
  /** @param {Subscription} own */
  const buttons = (own) => [
    own !== chosen &&
      h(
        "a.button",
        { href: href(["groups", group], { topic: own.topic, member: own.member }) },
        "Details",
      ),
    button("Seek", () => seek(group, own)),
  ];
  return table(
    "topics",
    all,
    [
      { label: "Topic", cell: (own) => [topicLink(own.topic), own.member && ` for ${own.member}`] },
      figure(
        "Lag",
        (own) => own.lag,
        (lag, own) => (own.lagAtLeast ? "≥ " : "") + count(lag),
      ),
      figure("Oldest", (own) => own.oldestAgeMs, duration),
      figure("Leased", (own) => own.leased),
      figure("Retrying", (own) => own.retrying),
      figure("Expired", (own) => own.expired),
      figure("Dropped", (own) => own.droppedUnread),
      {
        label: "Filter",
        kind: "wide",
        cell: (own) => Object.values(own.filter ?? {}).map((text) => h("code", {}, text)),
      },
      { label: "", kind: "buttons", cell: buttons },
    ],
    { size: 10, empty: "The group has read no topic yet." },
  );
}

/**
 * @param {Subscription} subscription
 * @param {UnackedList} unacked
 * @param {boolean} oneOfMany
 */
function details({ topic, member, members, oldestHeld, queues }, { oldest, stuckKeys }, oneOfMany) {
  /** @param {string} text */
  const title = (text) => [
    text,
    oneOfMany && h("small", {}, `on ${topic}${member && ` for ${member}`}`),
  ];
  const size = 5;
  const stuck = table(
    "stuck keys",
    stuckKeys,
    [
      { label: "Order key", cell: (own) => h("code", {}, own.first.message.message.orderKey) },
      figure(
        "Waiting behind it",
        (own) => own.waiting,
        (waiting, own) => (own.waitingAtLeast ? "≥ " : "") + count(waiting),
      ),
      { label: "First message", cell: (own) => messageLink(own.first.message) },
      { label: "Stored", cell: (own) => relative(own.first.message.storedAtMs) },
      figure("Failures", (own) => own.first.failures),
      { label: "Now", kind: "wide", cell: (own) => whereabouts(own.first) },
    ],
    { size },
  );
  const waiting = table(
    "oldest unacked",
    oldest,
    [
      { label: "Message", cell: (own) => messageLink(own.message) },
      { label: "Stored", cell: (own) => relative(own.message.storedAtMs) },
      { label: "Tag", cell: (own) => own.message.message.tag },
      {
        label: "Order key",
        cell: ({ message: { message } }) => message.orderKey && h("code", {}, message.orderKey),
      },
      figure("Failures", (own) => own.failures),
      { label: "Now", kind: "wide", cell: whereabouts },
    ],
    { size },
  );
  const connected = table(
    "members",
    members,
    [
      { label: "Client", cell: (own) => own.client || h("span.faint", {}, "Unnamed") },
      { label: "Address", cell: (own) => own.address },
      figure("Leased", (own) => own.leased),
    ],
    { size, empty: "No consumer is connected." },
  );
  const held = table(
    "oldest leases",
    oldestHeld,
    [
      { label: "Message", cell: ({ id }) => messageLink({ id, topic }) },
      figure("Held for", (own) => own.ageMs, duration),
      figure("Attempt", (own) => own.attempt),
      { label: "Holder", kind: "wide", cell: (own) => own.holder },
    ],
    { size },
  );
  const progress = table(
    "queues",
    queues,
    [
      { label: "Queue", cell: (own) => own.queue },
      { label: "Finished before", kind: "figure", cell: (own) => count(own.offset) },
      { label: "Next offset", kind: "figure", cell: (own) => count(own.endOffset) },
      figure("Distance", (own) => Number(own.endOffset) - Number(own.offset)),
    ],
    { size },
  );
  return [
    stuckKeys.length > 0 && card(title("Stuck keys"), stuck),
    oldest.length > 0 && card(title("Oldest unacked messages"), waiting),
    h("div.halves", {}, card(title("Members"), connected), card(title("Queues"), progress)),
    oldestHeld.length > 0 && card(title("Oldest leases"), held),
  ];
}

/** @param {Unacked} unacked */
function whereabouts({ holder, retryAtMs }) {
  if (holder) return [badge("busy", "Leased"), ` to ${holder}`];
  if (Number(retryAtMs) > now())
    return [badge("warn", "Backing off"), " next try ", relative(retryAtMs)];
  return badge("plain", "Waiting");
}
