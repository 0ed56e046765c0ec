// Finds messages. The search is in the address, so that it can be passed to a colleague.

import { call, Refusal } from "../api.js";
import { choice, describe, field, submitted } from "../dialogs.js";
import { h, heading, href, reload } from "../dom.js";
import { parseTime } from "../format.js";
import { messageCard } from "../message.js";

/** @import { Page } from "../main.js" */

export const PAGE_MESSAGES = 20;
const WAYS = { id: "Id", key: "Lookup key", offset: "Offset", time: "Time" };

/** @typedef {{by: string, value: string, topic: string, queue: string}} Search */

/** @type {Page} */
export async function searchPage({ query, status }) {
  const search = read((name) => query.get(name) ?? "");
  // A relative time counts from the broker's clock.
  await status;
  let [found, failure] = [/** @type {Found[]} */ ([]), ""];
  try {
    if (search.value) found = (await call("Admin/FindMessages", request(search))).messages;
  } catch (error) {
    if (error instanceof Refusal && ![400, 403, 404].includes(error.status)) throw error;
    failure = describe(error);
  }

  /** @param {Event} event */
  const onsubmit = (event) => {
    const address = href(["messages"], read(submitted(event)));
    if (address === location.hash) reload();
    else location.hash = address;
  };
  const last = found.at(-1)?.message;
  const onwards =
    search.by === "offset" && last
      ? h(
          "a.button",
          { href: href(["messages"], { ...search, value: String(BigInt(last.offset) + 1n) }) },
          "Later messages",
        )
      : found.length === PAGE_MESSAGES && `These are the first ${PAGE_MESSAGES}.`;
  const hint = search.value
    ? "No message matches."
    : "A search by id or key covers every topic. One by offset, or by a time such as 10m ago, needs a topic.";
  return () => [
    heading("Messages", "Find a message, and see what each group did with it."),
    h(
      "form.card.search",
      { onsubmit },
      choice("By", "by", WAYS, search.by),
      field("Value", "value", { value: search.value, required: true, autofocus: !search.value }),
      field("Topic", "topic", { value: search.topic, placeholder: "Any" }),
      field("Queue", "queue", { value: search.queue, type: "number", min: 0, placeholder: "0" }),
      h("button.primary", { type: "submit" }, "Search"),
    ),
    h("p.banner.bad", { role: "alert" }, failure),
    found.map(messageCard),
    !failure && h("p.empty", {}, found.length > 0 ? onwards : hint),
  ];
}

/**
 * @param {(name: string) => string} value
 * @returns {Search}
 */
const read = (value) => ({
  by: value("by"),
  value: value("value").trim(),
  topic: value("topic").trim(),
  queue: value("by") === "offset" ? value("queue") : "",
});

/** @param {Search} search */
function request({ by, value, topic, queue }) {
  const scope = { topic, limit: PAGE_MESSAGES };
  if (by === "time") return { ...scope, timeMs: parseTime(value) };
  if (by !== "offset") return { ...scope, [by === "key" ? "key" : "id"]: value };
  const offset = value.replaceAll(",", "");
  if (!/^\d+$/.test(offset)) throw new Error(`"${value}" is not an offset; write a whole number.`);
  return { ...scope, offset: { queue: Number(queue), offset } };
}
