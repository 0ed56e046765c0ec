// Messages that no group sees yet: pending timers and open transactions.

import { call } from "../api.js";
import { badge, button, h, heading, href, messageLink, topicLink } from "../dom.js";
import { count, plural, relative, time } from "../format.js";
import { figure, table } from "../table.js";
import { cancelTimer, recheck, settle } from "./actions.js";

/** @import { Page } from "../main.js" */

const LISTED = 200;

/** @type {Page} */
export async function timersPage({ query }) {
  const topic = query.get("topic") ?? "";
  const { pending, timers } = await call("Admin/ListTimers", { topic, limit: LISTED });
  const summary = [
    plural(pending, "delayed message"),
    topic && [" in ", topicLink(topic)],
    Number(pending) > LISTED && `, of which these are the ${LISTED} soonest`,
  ];
  return () => [
    heading("Timers", summary),
    h(
      "section.card",
      {},
      table(
        "timers",
        timers,
        [
          { label: "Due", cell: (own) => relative(own.dueAtMs) },
          { label: "At", cell: (own) => time(own.dueAtMs) },
          { label: "Message", cell: (own) => messageLink(own.message) },
          { label: "Topic", cell: (own) => topicLink(own.message.topic) },
          { label: "Tag", cell: (own) => own.message.message.tag },
          { label: "Keys", cell: (own) => own.message.message.keys.join(", ") },
          {
            label: "",
            kind: "buttons",
            cell: (own) => button("Cancel", () => cancelTimer(own), "danger"),
          },
        ],
        { text: (own) => words(own.message), empty: "No timer is pending." },
      ),
    ),
  ];
}

/** @type {Page} */
export async function transactionsPage({ query }) {
  const [topic, onlyParked] = [query.get("topic") ?? "", query.has("parked")];
  const { open, parked, transactions } = await call("Admin/ListTransactions", {
    topic,
    onlyParked,
    limit: LISTED,
  });
  const summary = [
    plural(open, "open transaction"),
    topic && [" in ", topicLink(topic)],
    `, ${count(parked)} parked after the last check went unanswered.`,
    transactions.length === LISTED && ` These are the ${LISTED} oldest.`,
  ];
  /** @type {(label: string, only: boolean) => Node} */
  const segment = (label, only) => {
    const to = href(["transactions"], { topic, parked: only ? "yes" : "" });
    return h("a", { href: to, "aria-current": only === onlyParked && "true" }, label);
  };
  /** @param {OpenTransaction} own */
  const buttons = (own) => [
    own.parked && button("Ask again", () => recheck(own)),
    button("Commit", () => settle(own, true)),
    button("Roll back", () => settle(own, false), "danger"),
  ];
  return () => [
    heading(
      "Transactions",
      summary,
      h("div.segments", {}, segment("All open", false), segment("Parked", true)),
    ),
    h(
      "section.card",
      {},
      table(
        "transactions",
        transactions,
        [
          { label: "Message", cell: (own) => messageLink(own.message) },
          {
            label: "State",
            cell: (own) => (own.parked ? badge("warn", "Parked") : badge("busy", "Open")),
          },
          { label: "Begun", cell: (own) => relative(own.message.storedAtMs) },
          figure("Checks", (own) => own.checks),
          { label: "Topic", cell: (own) => topicLink(own.message.topic) },
          { label: "Producer group", cell: (own) => own.producerGroup },
          { label: "", kind: "buttons", cell: buttons },
        ],
        {
          text: (own) => `${words(own.message)} ${own.producerGroup} ${own.transaction}`,
          empty: `No transaction is ${onlyParked ? "parked" : "open"}.`,
        },
      ),
    ),
  ];
}

/** @param {StoredMessage} stored */
const words = ({ id, topic, message }) => [id, topic, message.tag, ...message.keys].join(" ");
