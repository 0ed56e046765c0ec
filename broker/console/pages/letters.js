// Dead letters: which groups have them, and those of one group.

import { call, listGroups } from "../api.js";
import {
  button,
  card,
  groupLink,
  h,
  heading,
  href,
  messageLink,
  redraw,
  reload,
  topicLink,
} from "../dom.js";
import { plural, relative, sum } from "../format.js";
import { bodyText, cause } from "../message.js";
import { figure, table } from "../table.js";
import { purgeLetters, redrive } from "./actions.js";

/** @import { Page } from "../main.js" */

const PAGE_LETTERS = 50;
const PREVIEW_BYTES = 120;

/** @type {Page} */
export async function letterGroupsPage() {
  const groups = (await listGroups()).filter((own) => Number(own.deadLetters));
  const total = sum(groups, (own) => own.deadLetters);
  /** @param {ListedGroup} group */
  const all = ({ name, deadLetters }) => ({ group: name, ids: [], total: deadLetters });
  return () => [
    heading("Dead letters", `${plural(total, "message")} that a group gave up on`),
    h(
      "section.card",
      {},
      table(
        "groups",
        groups,
        [
          {
            label: "Group",
            cell: ({ name }) => h("a", { href: href(["letters", name]) }, name),
            sort: (own) => own.name,
          },
          figure("Dead letters", (own) => own.deadLetters),
          {
            label: "",
            kind: "buttons",
            cell: (own) => button("Redrive all", () => redrive(all(own))),
          },
        ],
        { sorted: 1, empty: "No group has dead letters." },
      ),
    ),
  ];
}

/** @type {Page} */
export async function lettersPage({ name: group, query }) {
  const fromOffset = query.get("from") ?? "0";
  const { total, letters, nextOffset } = await call("Admin/ListDeadLetters", {
    group,
    fromOffset,
    limit: PAGE_LETTERS,
  });
  /** @type {Set<string>} */
  const ticked = new Set();
  /** @type {(label: string, ids: string[]) => Node} */
  const tick = (label, ids) => {
    const checked = ids.every((id) => ticked.has(id));
    const onchange = () => {
      for (const id of ids) ticked[checked ? "delete" : "add"](id);
      redraw();
    };
    return h("input", { type: "checkbox", "aria-label": label, checked, onchange });
  };

  return () => {
    const chosen = { group, ids: [...ticked], total };
    const which = ticked.size ? `${ticked.size} selected` : "all";
    const list = table(
      "dead letters",
      letters,
      [
        {
          label: tick(
            "Select this page",
            letters.map(({ id }) => id),
          ),
          kind: "tick",
          cell: ({ id }) => tick(`Select ${id}`, [id]),
        },
        { label: "Message", cell: ({ id }) => messageLink({ id, topic: "" }) },
        { label: "Died", cell: (own) => relative(own.storedAtMs) },
        { label: "Cause", cell: ({ message: { origin } }) => origin && cause(origin) },
        { label: "Topic", cell: ({ message: { origin } }) => origin && topicLink(origin.topic) },
        { label: "Tag", cell: (own) => own.message.tag },
        {
          label: "Body",
          kind: "wide",
          cell: (own) =>
            h(
              "a.preview",
              { href: href(["messages"], { by: "offset", topic: own.topic, value: own.offset }) },
              bodyText(own, PREVIEW_BYTES),
            ),
        },
      ],
      {
        size: PAGE_LETTERS,
        empty: Number(total) ? "There are no later ones." : "The group has no dead letters.",
      },
    );
    return [
      heading(
        `Dead letters of ${group}`,
        [`${plural(total, "message")} that `, groupLink(group), " gave up on"],
        button("Refresh", reload),
        Number(total) > 0 && [
          button(`Purge ${which}`, () => purgeLetters(chosen), "danger"),
          button(`Redrive ${which}`, () => redrive(chosen), "primary"),
        ],
      ),
      card(
        "Oldest first",
        list,
        fromOffset !== "0" && h("a.button", { href: href(["letters", group]) }, "First"),
        nextOffset &&
          h("a.button", { href: href(["letters", group], { from: nextOffset }) }, "Later"),
      ),
    ];
  };
}
