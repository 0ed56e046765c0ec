// Everything that the console can change. Each action names its target and asks first.

import { call, toBase64 } from "../api.js";
import { ask, choice, field } from "../dialogs.js";
import { h, href, messageLink, topicLink } from "../dom.js";
import { count, parseDuration, parseTime, plural, time } from "../format.js";

/** @param {string} [topic] */
export function send(topic) {
  ask({
    title: topic ? `Send a message to ${topic}` : "Send a message",
    text: "It is a real message: every group of the topic will get it.",
    fields: [
      !topic &&
        field("Topic", "topic", { required: true, placeholder: "An unknown one is created" }),
      field("Body", "body", { rows: 5 }),
      h(
        "div.pair",
        {},
        field("Tag", "tag"),
        field("Lookup keys", "keys", { placeholder: "With spaces between" }),
      ),
      h(
        "div.pair",
        {},
        field("Order key", "order"),
        field("Delay", "delay", { placeholder: "Such as 30s" }),
      ),
      field("Properties", "properties", { rows: 2, placeholder: "name=value, one a line" }),
    ],
    verb: "Send",
    async run(value) {
      const to = topic ?? value("topic").trim();
      const message = {
        body: toBase64(value("body")),
        tag: value("tag").trim(),
        keys: value("keys").split(/\s+/).filter(Boolean),
        orderKey: value("order").trim(),
        properties: Object.fromEntries(
          value("properties")
            .split("\n")
            .filter((line) => line.trim())
            .map(property),
        ),
        delayMs: value("delay").trim() ? parseDuration(value("delay")) : undefined,
      };
      const { placements } = await call("Broker/Send", {
        topic: to,
        batch: { messages: [message] },
      });
      return [
        "Sent ",
        placements.map(({ number }) => messageLink({ id: number, topic: to })),
        ` to ${to}.`,
      ];
    },
  });
}

/** @param {string} line */
function property(line) {
  const at = line.indexOf("=");
  if (at < 1) throw new Error(`The property "${line}" has no name and value; write name=value.`);
  return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
}

export function addTopic() {
  ask({
    title: "Add a topic",
    fields: [
      field("Name", "name", { required: true }),
      field("Queues", "queues", { type: "number", min: 1, value: 1, required: true }),
    ],
    verb: "Add",
    async run(value) {
      const request = { name: value("name").trim(), settings: { queues: Number(value("queues")) } };
      return ["Added ", topicLink((await call("Admin/CreateTopic", request)).name), "."];
    },
  });
}

/** @param {Topic} topic */
export function purgeTopic({ name, messages }) {
  ask({
    title: `Purge topic ${name}?`,
    text: `This drops its ${plural(messages, "message")} for good, read or not. Timers and open transactions stay.`,
    verb: "Purge",
    danger: true,
    retype: name,
    run: async () =>
      `Purged ${plural((await call("Admin/PurgeTopic", { name })).messages, "message")} from ${name}.`,
  });
}

/** @param {Topic} topic */
export function deleteTopic({ name, messages, groups }) {
  ask({
    title: `Delete topic ${name}?`,
    text: `This drops its ${plural(messages, "message")}, its timers and transactions, and the progress of ${plural(groups.length, "group")} on it, for good.`,
    verb: "Delete",
    danger: true,
    retype: name,
    async run() {
      await call("Admin/DeleteTopic", { name });
      location.hash = href(["topics"]);
      return `Deleted topic ${name}.`;
    },
  });
}

/** @param {string} name */
export function deleteGroup(name) {
  ask({
    title: `Delete group ${name}?`,
    text: "This drops its settings and its progress on every topic, for good. Its dead letters stay, as a topic.",
    verb: "Delete",
    danger: true,
    retype: name,
    async run() {
      await call("Admin/DeleteGroup", { name });
      location.hash = href(["groups"]);
      return `Deleted group ${name}.`;
    },
  });
}

/**
 * @param {string} group
 * @param {Subscription} subscription
 */
export function seek(group, { topic, member, lag }) {
  const places = {
    time: "A time",
    offset: "An offset",
    earliest: "The oldest message: deliver everything again",
    latest: "The end: skip everything that waits",
  };
  ask({
    title: `Move ${member ? `${member} of ` : ""}group ${group} on topic ${topic}?`,
    text: `Messages before the new place count as finished, and all after it are delivered, acked or not. The group now has ${plural(lag, "unacked message")}.`,
    fields: [
      choice("Move to", "by", places),
      field("Time", "time", { placeholder: "10m ago, or 2030-05-17 09:30" }),
      field("Offset", "offset", { type: "number", min: 0 }),
      field("Queue", "queue", { type: "number", min: 0, placeholder: "All" }),
    ],
    verb: "Seek",
    danger: true,
    async run(value) {
      const by = value("by");
      if (by === "offset" && !value("offset")) throw new Error("Give the offset to move to.");
      const timeMs = by === "time" ? parseTime(value("time")) : undefined;
      const to =
        timeMs === undefined ? { [by]: by === "offset" ? value("offset") : true } : { timeMs };
      const queue = value("queue") ? Number(value("queue")) : undefined;
      const { subscriptions } = await call("Admin/Seek", { group, topic, member, to, queue });
      const moved = subscriptions.find((own) => own.topic === topic && own.member === member);
      const place = timeMs === undefined ? "" : ` to ${time(timeMs)}`;
      return `Moved ${group}${place}. Its lag on ${topic} is now ${count(moved?.lag ?? 0)}.`;
    },
  });
}

/**
 * The dead letters with these ids, or with none all `total` of them.
 * @typedef {{group: string, ids: string[], total: Long}} Letters
 */

/** @param {Letters} letters */
const lettersNamed = ({ group, ids, total }) =>
  `${ids.length ? "" : "all "}${plural(ids.length || total, "dead letter")} of group ${group}`;

/** @param {Letters} letters */
export function redrive(letters) {
  const { group, ids } = letters;
  ask({
    title: `Redrive ${lettersNamed(letters)}?`,
    text: "They return to this group alone, with a fresh retry count.",
    verb: "Redrive",
    async run() {
      const done = await call("Admin/Redrive", { group, ids, all: ids.length === 0 });
      const skipped = done.skipped.map(({ id, reason }) =>
        h("li", {}, h("code", {}, id), `: ${reason}`),
      );
      return [
        `Redrove ${plural(done.redriven, "dead letter")}.`,
        skipped.length > 0 && [
          ` ${count(done.skippedCount)} could not return:`,
          h("ul", {}, skipped),
        ],
      ];
    },
  });
}

/** @param {Letters} letters */
export function purgeLetters(letters) {
  const { group, ids } = letters;
  ask({
    title: `Purge ${lettersNamed(letters)}?`,
    text: "They can then never be redriven.",
    verb: "Purge",
    danger: true,
    retype: ids.length ? "" : group,
    async run() {
      const done = await call("Admin/PurgeDeadLetters", { group, ids, all: ids.length === 0 });
      return `Purged ${plural(done.messages, "dead letter")}.`;
    },
  });
}

/** @param {Timer} timer */
export function cancelTimer({ message: { id, topic }, dueAtMs }) {
  ask({
    title: `Cancel timer ${id} of topic ${topic}?`,
    text: `It is due at ${time(dueAtMs)}. No pending message of the topic with this id will be delivered.`,
    verb: "Cancel timer",
    danger: true,
    async run() {
      await call("Admin/CancelTimer", { id, topic });
      return `Cancelled timer ${id}.`;
    },
  });
}

/**
 * @param {OpenTransaction} open
 * @param {boolean} commit
 */
export function settle({ transaction, producerGroup, message }, commit) {
  const verb = commit ? "Commit" : "Roll back";
  ask({
    title: `${verb} transaction ${transaction} of topic ${message.topic}?`,
    text: `Its message will ${commit ? "" : "never "}be delivered. This is final, whatever ${producerGroup} decides later.`,
    verb,
    danger: !commit,
    async run() {
      const verdict = commit ? "VERDICT_COMMIT" : "VERDICT_ROLLBACK";
      const [refusal] = (await call("Broker/Decide", { decisions: [{ transaction, verdict }] }))
        .refusals;
      if (refusal) throw new Error(refusal.error.message);
      return `${commit ? "Committed" : "Rolled back"} transaction ${transaction}.`;
    },
  });
}

/** @param {OpenTransaction} open */
export function recheck({ transaction, producerGroup }) {
  ask({
    title: `Ask again about transaction ${transaction}?`,
    text: `The broker starts its checks with ${producerGroup} over.`,
    verb: "Ask again",
    async run() {
      await call("Admin/Recheck", { transaction });
      return `The checks of transaction ${transaction} start over.`;
    },
  });
}
