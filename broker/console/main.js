// The frame around the pages: navigation, signing in, and keeping what is shown fresh.

import { call, ifAllowed, Refusal, signIn, signOut, user } from "./api.js";
import { describe, field, submitted } from "./dialogs.js";
import { badge, button, h, href, patch } from "./dom.js";
import { count, duration, setClock, time } from "./format.js";
import { clusterPage, pageAt } from "./pages/cluster.js";
import { groupPage } from "./pages/group.js";
import { timersPage, transactionsPage } from "./pages/held.js";
import { letterGroupsPage, lettersPage } from "./pages/letters.js";
import { groupsPage, topicsPage } from "./pages/lists.js";
import { overviewPage } from "./pages/overview.js";
import { searchPage } from "./pages/search.js";
import { topicPage } from "./pages/topic.js";

/** @import { Child } from "./dom.js" */
/** @typedef {{name: string, query: URLSearchParams, status: Promise<BrokerStatus | null>}} Route */
/** @typedef {(route: Route) => Promise<() => Child>} Page Loads its data, and returns what draws it */

/**
 * @typedef {object} Section
 * @property {string} label
 * @property {Page} page
 * @property {Page} [item] For an address with a name after the section's
 * @property {(status: BrokerStatus) => Long} [total]
 */

/** @type {[string, Section][]} */
const SECTIONS = [
  ["", { label: "Overview", page: overviewPage }],
  ["topics", { label: "Topics", page: topicsPage, item: topicPage, total: (own) => own.topics }],
  ["groups", { label: "Groups", page: groupsPage, item: groupPage, total: (own) => own.groups }],
  ["messages", { label: "Messages", page: searchPage }],
  ["letters", { label: "Dead letters", page: letterGroupsPage, item: lettersPage }],
  ["timers", { label: "Timers", page: timersPage, total: (own) => own.pendingTimers }],
  [
    "transactions",
    { label: "Transactions", page: transactionsPage, total: (own) => own.openTransactions },
  ],
  ["cluster", { label: "Cluster", page: clusterPage }],
];
/** These load whole messages, so they do it only when asked. */
const STILL = [searchPage, lettersPage];

const REFRESH_MS = 2000;
/** A load is followed by a rest this many times as long, so that a large broker is asked less often. */
const REST_FACTOR = 40;
const REST_MAX_MS = 20_000;
const CLUSTER_REFRESH_MS = 10_000;

const state = {
  /** @type {(() => Child) | undefined} */
  view: undefined,
  /** @type {BrokerStatus | null} */
  status: null,
  /** @type {ClusterStatus | undefined} Only in a replica set */
  cluster: undefined,
  /** When to ask about the set next. A lone broker is asked once. */
  clusterDueMs: 0,
  /** @type {unknown} */
  failure: undefined,
  loadedAtMs: 0,
  paused: false,
  /** Rises with each load, so that a late answer to an earlier one is dropped. */
  turn: 0,
  timer: 0,
};

function locate() {
  const url = new URL(`page:${location.hash.slice(1) || "/"}`);
  const [, key = "", name = ""] = url.pathname.split("/");
  const section = SECTIONS.find(([own]) => own === key)?.[1];
  // A name typed by hand may hold a bare `%`, which this keeps.
  const decoded = name.replace(/%(25|7C)/gi, decodeURIComponent);
  return { key, section, name: decoded, page: name ? section?.item : section?.page, url };
}

async function load() {
  clearTimeout(state.timer);
  const [turn, beganMs] = [++state.turn, performance.now()];
  const { name, page, url } = locate();
  const status = ifAllowed(call("Admin/GetStatus")).then((status) => {
    if (status) setClock(status.nowMs);
    return status;
  });
  const route = { name, query: url.searchParams, status };
  const loading = page?.(route);
  const [own, view] = await Promise.allSettled([
    status,
    loading ?? Promise.reject("There is no such page"),
  ]);
  if (turn !== state.turn) return;

  state.failure = view.status === "rejected" ? view.reason : undefined;
  if (own.status === "fulfilled") state.status = own.value;
  else if (page !== clusterPage) state.failure = own.reason;
  if (own.status === "rejected" && own.reason.status === 503) state.status = null;
  const refusal = state.failure instanceof Refusal ? state.failure.error : undefined;
  if (refusal?.code === "ERROR_CODE_NOT_LEADER") {
    // Through a tunnel or a proxy, the leader's own address may be out of the browser's reach.
    const { leaderHttpAddress, httpAddress } = refusal;
    if (leaderHttpAddress && httpAddress === location.host)
      location.replace(pageAt(leaderHttpAddress));
    state.view = await clusterPage(route).catch(() => undefined);
    if (turn !== state.turn) return;
  } else if (!state.failure && view.status === "fulfilled") {
    Object.assign(state, { view: view.value, loadedAtMs: Date.now() });
  } else if (!isAway()) state.view = undefined;
  draw();

  if (needsSignIn()) return;
  if (performance.now() >= state.clusterDueMs) loadCluster();
  if (page && (isAway() || !STILL.includes(page))) {
    // Waiting for a node that is down costs the broker nothing.
    const busyMs = isAway() || page === clusterPage ? 0 : performance.now() - beganMs;
    const restMs = Math.min(busyMs * REST_FACTOR, REST_MAX_MS);
    state.timer = setTimeout(refresh, Math.max(restMs, REFRESH_MS));
  }
}

/** This is apart from the page, as it waits for every node. */
async function loadCluster() {
  state.clusterDueMs = performance.now() + CLUSTER_REFRESH_MS;
  const cluster = await call("Cluster/GetCluster").catch(() => undefined);
  if (cluster?.nodes.length === 0) state.clusterDueMs = Number.POSITIVE_INFINITY;
  else state.cluster = cluster ?? state.cluster;
  draw();
}

function refresh() {
  if (state.paused || document.hidden) state.timer = setTimeout(refresh, REFRESH_MS / 4);
  else load();
}

/** @param {number[]} statuses */
const failedWith = (...statuses) =>
  state.failure instanceof Refusal && statuses.includes(state.failure.status);
const needsSignIn = () => failedWith(401);
const isAway = () => failedWith(0, 502, 503, 504);

/** What went wrong with the last load, if anything did. */
function failureText() {
  const { failure, view, loadedAtMs } = state;
  if (!failure) return undefined;
  const refusal = failure instanceof Refusal ? failure.error : undefined;
  if (refusal?.code !== "ERROR_CODE_NOT_LEADER") {
    return [
      describe(failure),
      view && ` This is how things stood at ${time(loadedAtMs).slice(11)}.`,
    ];
  }
  const { leaderHttpAddress: leader } = refusal;
  if (leader) return ["Only the leader has this page: ", h("a", { href: pageAt(leader) }, leader)];
  return view && leader === undefined
    ? "This page returns once the set has a leader."
    : describe(failure);
}

function draw() {
  const [side, main] = [document.getElementById("side"), document.getElementById("page")];
  if (!side || !main) return;
  const { key, section, name } = locate();
  document.title = [name, section?.label, `Apogee ${location.host}`].filter(Boolean).join(" · ");
  document.body.classList.toggle("signing-in", needsSignIn());
  patch(side, sidebar(key));
  const content = [h("p.banner.bad", { role: "alert" }, failureText()), state.view?.()];
  patch(main, needsSignIn() ? signInForm() : content);
}

/** @param {string} current */
function sidebar(current) {
  const { status, paused, cluster } = state;
  const down = cluster?.nodes.filter((own) => !own.up).length;
  const links = SECTIONS.filter(([key]) => key !== "cluster" || cluster).map(
    ([key, { label, total }]) =>
      h(
        "a",
        { href: href([key]), "aria-current": key === current && "page" },
        label,
        status && total && Number(total(status)) > 0 && h("small", {}, count(total(status))),
        key === "cluster" && Boolean(down) && badge("bad", `${down} down`),
      ),
  );
  const pause = () => {
    state.paused = !paused;
    draw();
  };
  const leave = () => {
    signOut();
    location.reload();
  };
  const [tone, liveness] = failedWith(0, 502, 504)
    ? ["red", "No answer"]
    : paused
      ? ["amber", "Paused"]
      : ["green", "Live"];
  return [
    h("a.brand", { href: href([]) }, h("img", { src: "icon.svg", alt: "" }), "Apogee"),
    h("nav", {}, links),
    h(
      "footer",
      {},
      h("div", {}, h(`span.key.${tone}`, {}, liveness), button(paused ? "Resume" : "Pause", pause)),
      user() && h("div", {}, h("span", {}, user()), button("Sign out", leave)),
      status && h("small", {}, `Version ${status.version}, up ${duration(status.uptimeMs)}`),
    ),
  ];
}

function signInForm() {
  /** @param {Event} event */
  const onsubmit = async (event) => {
    const value = submitted(event);
    signIn(value("user").trim(), value("secret").trim());
    // A page makes several calls, and each would count as a failed sign-in.
    await call("Broker/Describe").then(navigate, (failure) => {
      state.failure = failure;
      draw();
    });
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1.brand", {}, h("img", { src: "icon.svg", alt: "" }), "Sign in to Apogee"),
    field("User", "user", {
      autocomplete: "username",
      required: true,
      autofocus: true,
      value: user(),
    }),
    field("Secret", "secret", {
      type: "password",
      autocomplete: "current-password",
      required: true,
    }),
    h("p.failure", { role: "alert" }, user() && describe(state.failure)),
    h("button.primary", { type: "submit" }, "Sign in"),
  );
}

function navigate() {
  Object.assign(state, { view: undefined, failure: undefined });
  document.getElementById("page")?.replaceChildren();
  draw();
  load();
}

addEventListener("hashchange", navigate);
addEventListener("reload", load);
addEventListener("redraw", draw);
navigate();
