// A replica set, as the node that serves this page sees it.

import { call } from "../api.js";
import { ask, describe } from "../dialogs.js";
import { badge, button, card, h, heading, tiles } from "../dom.js";
import { count, word } from "../format.js";
import { figure, table } from "../table.js";

/** @import { Page } from "../main.js" */

/**
 * The present page on another node.
 * @param {string} httpAddress
 */
export const pageAt = (httpAddress) => `${location.protocol}//${httpAddress}/${location.hash}`;

/** @type {Page} */
export async function clusterPage() {
  const { node, leader, term, nodes, problem } = await call("Cluster/GetCluster");
  if (nodes.length === 0) return () => heading("Cluster", "This broker runs alone.");
  const voters = nodes.filter((own) => own.role !== "NODE_ROLE_LEARNER");
  const spare = voters.filter((own) => own.up).length - Math.floor(voters.length / 2) - 1;
  const up = nodes.filter((own) => own.up).length;

  const list = table("nodes", nodes, [
    {
      label: "Node",
      cell: (own) => [own.node, own.node === node && h("span.faint", {}, " (this one)")],
    },
    { label: "Role", cell: role },
    { label: "Address", cell: (own) => own.address },
    { label: "Entries", kind: "figure", cell: (own) => own.entries && count(own.entries) },
    figure("Behind by", (own) => own.lagEntries ?? 0),
    { label: "Version", cell: (own) => own.version },
    {
      label: "Console",
      cell: ({ httpAddress }) => httpAddress && h("a", { href: pageAt(httpAddress) }, httpAddress),
    },
    {
      label: "",
      kind: "buttons",
      cell: (own) =>
        node === leader &&
        own.up &&
        own.role === "NODE_ROLE_FOLLOWER" &&
        button("Hand over", () => handOver(own)),
    },
  ]);
  const troubled = nodes.filter((own) => own.problem && own.problem !== problem);
  return () => [
    heading("Cluster", `The replica set as node ${node} sees it`),
    h("p.banner.bad", {}, problem && describe(`there is no leader: ${problem}`)),
    tiles([
      {
        label: "Leader",
        value: leader === "0" ? "None" : `Node ${leader}`,
        note: `term ${count(term)}`,
        tone: leader === "0" && "bad",
      },
      { label: "Nodes up", value: `${up} of ${nodes.length}`, tone: up < nodes.length && "warn" },
      {
        label: "Can lose",
        value: spare > 0 ? `${spare} more` : "None",
        note: spare < 0 ? "the majority is gone" : "and keep serving",
        tone: spare < 0 ? "bad" : spare === 0 && "warn",
      },
    ]),
    card("Nodes", list),
    troubled.map((own) =>
      h("p.banner.warn", {}, own.up && `Node ${own.node}: `, describe(own.problem)),
    ),
  ];
}

/** @param {NodeStatus} node */
function role({ role, up }) {
  if (!up) return badge("bad", "Down");
  if (role === "NODE_ROLE_UNSPECIFIED") return badge("warn", "Not joined");
  const tone =
    role === "NODE_ROLE_LEADER" ? "good" : role === "NODE_ROLE_LEARNER" ? "busy" : "plain";
  return badge(tone, word(role, "NODE_ROLE_"));
}

/** @param {NodeStatus} to */
function handOver({ node, address }) {
  ask({
    title: `Hand the lead to node ${node} at ${address}?`,
    text: "Clients pause and move to it. Messages that consumers hold are delivered again.",
    verb: "Hand over",
    run: async () => `Node ${(await call("Cluster/HandOver", { node })).leader} leads now.`,
  });
}
