// The lists of all topics and all groups, and how a group's state is judged.

import { call, listGroups } from "../api.js";
import { badge, button, groupLink, h, heading, href, topicLink } from "../dom.js";
import { bytes, count, duration, plural, rate, sum } from "../format.js";
import { figure, table } from "../table.js";
import { addTopic, send } from "./actions.js";

/** @import { Child, Tone } from "../dom.js" */
/** @import { Page } from "../main.js" */

/** A group whose oldest unacked message is older than this is behind, and not just busy. */
const BEHIND_MS = 60_000;
const NAMES_MAX = 3;
/** How much trouble each state is. */
const STATES = {
  Stalled: 4,
  Retrying: 3,
  "No members": 2,
  Behind: 2,
  "Dead letters": 1,
  Working: 0,
  "Up to date": 0,
};

/** @type {Page} */
export async function topicsPage() {
  const { topics } = await call("Admin/ListTopics");
  const summary = `${plural(topics.length, "topic")} with ${plural(
    sum(topics, (own) => own.messages),
    "message",
  )}`;
  return () => [
    heading(
      "Topics",
      summary,
      button("Add topic", addTopic),
      button("Send a message", () => send(), "primary"),
    ),
    h(
      "section.card",
      {},
      table(
        "topics",
        topics,
        [
          {
            label: "Topic",
            cell: (own) => topicLink(own.name),
            sort: (own) => own.name.replace("%", "~"),
          },
          figure("Sent", (own) => own.sendRate, rate),
          figure("Messages", (own) => own.messages),
          figure("Size", (own) => own.storedBytes, bytes),
          figure("Queues", (own) => own.settings.queues),
          figure("Timers", (own) => own.pendingTimers),
          figure("Transactions", (own) => own.openTransactions),
          { label: "Groups", kind: "wide", cell: (own) => some(own.groups, groupLink) },
        ],
        {
          text: (own) => own.name,
          sorted: 0,
          empty: "There are no topics yet. The first send to one creates it.",
        },
      ),
    ),
  ];
}

/** @type {Page} */
export async function groupsPage() {
  const groups = (await listGroups()).map(standing);
  const summary = `${plural(groups.length, "group")} with ${plural(
    sum(groups, (own) => own.lag),
    "unacked message",
  )}`;
  return () => [
    heading("Groups", summary),
    h(
      "section.card",
      {},
      groupTable(groups, {
        filter: true,
        empty: "There are no groups yet. The first consumer of one creates it.",
      }),
    ),
  ];
}

/** @typedef {ReturnType<typeof standing>} Standing */

/**
 * A group's subscriptions taken together. `trouble` is 0 if all is well.
 * @param {ListedGroup} group
 */
export function standing(group) {
  let [lag, oldestMs, retrying, stalled, unread, atLeast] = [0, 0, 0, false, false, ""];
  const members = [];
  for (const own of group.subscriptions) {
    lag += Number(own.lag);
    retrying += Number(own.retrying);
    oldestMs = Math.max(oldestMs, Number(own.oldestAgeMs));
    stalled ||= own.stalled !== "";
    unread ||= own.lag !== "0" && own.leased === "0" && own.members.length === 0;
    if (own.lagAtLeast) atLeast = "≥ ";
    for (const { client, address } of own.members) members.push(`${client} ${address}`);
  }
  const idle = group.ackRate === 0;
  /** @type {keyof typeof STATES} */
  const state =
    (stalled && "Stalled") ||
    (retrying > 0 && "Retrying") ||
    (unread && idle && "No members") ||
    (oldestMs > BEHIND_MS && "Behind") ||
    (group.deadLetters !== "0" && "Dead letters") ||
    (lag > 0 || !idle ? "Working" : "Up to date");
  const trouble = STATES[state];
  /** @type {Tone} */
  const tone = stalled ? "bad" : trouble ? "warn" : "good";
  return {
    group,
    lag,
    atLeast,
    oldestMs,
    retrying,
    members: members.length && new Set(members).size,
    trouble,
    tone,
    state,
  };
}

/**
 * @param {Standing[]} groups
 * @param {{empty: Child, filter?: boolean, size?: number}} options
 */
export function groupTable(groups, { filter, ...options }) {
  /** @param {Standing} own */
  const topics = (own) => [...new Set(own.group.subscriptions.map(({ topic }) => topic))];
  return table(
    "groups",
    groups,
    [
      { label: "Group", cell: (own) => groupLink(own.group.name), sort: (own) => own.group.name },
      { label: "State", cell: (own) => badge(own.tone, own.state), sort: (own) => own.trouble },
      figure(
        "Lag",
        (own) => own.lag,
        (lag, own) => own.atLeast + count(lag),
      ),
      figure("Oldest", (own) => own.oldestMs, duration),
      figure("Acked", (own) => own.group.ackRate, rate),
      figure("Members", (own) => own.members),
      figure("Retrying", (own) => own.retrying),
      figure(
        "Dead letters",
        (own) => own.group.deadLetters,
        (letters, own) => h("a", { href: href(["letters", own.group.name]) }, count(letters)),
      ),
      { label: "Topics", kind: "wide", cell: (own) => some(topics(own), topicLink) },
    ],
    {
      ...options,
      sorted: 1,
      ...(filter && { text: (own) => `${own.group.name} ${topics(own).join(" ")}` }),
    },
  );
}

/**
 * @param {string[]} names
 * @param {(name: string) => Child} link
 */
const some = (names, link) => [
  names.slice(0, NAMES_MAX).map((name, place) => [place > 0 && ", ", link(name)]),
  names.length > NAMES_MAX && h("span.faint", {}, ` and ${count(names.length - NAMES_MAX)} more`),
];
