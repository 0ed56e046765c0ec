// The console in Chromium, against the real binary. Every page must also load with no script error,
// no breach of its content security policy and no request to another host.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { after, test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { Broker, DEADLINE_MS, launch } from "./rig.js";

const browser = await launch();
after(() => browser.close());

/** Keeps a picture of the page, if `SCREENSHOTS` names a folder. */
const shot = (page, name) =>
  process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });

const HOUR_MS = 3_600_000;

function scenario(name, run, flags = []) {
  test(name, async () => {
    const broker = await new Broker().start(...flags);
    const context = await browser.newContext({ timezoneId: "Asia/Kolkata" });
    const page = await context.newPage();
    page.setDefaultTimeout(DEADLINE_MS);
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("dialog", (dialog) => faults.push(dialog.message()));
    page.on(
      "console",
      (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()),
    );
    page.on("request", (own) => own.url().includes(broker.host) || faults.push(own.url()));
    const row = (table, text) =>
      page.getByRole("table", { name: table }).locator("tbody tr", { hasText: text });
    const user = {
      row,
      open: (path) => page.goto(`http://${broker.http}/#/${path}`),
      sees: (text, within = page) =>
        within.getByText(text).filter({ visible: true }).first().waitFor(),
      press: (name, within = page) => within.getByRole("button", { name, exact: true }).click(),
      fill: (label, text) => page.getByLabel(label).last().fill(text),
      dialog: page.getByRole("dialog"),
    };
    try {
      await run({ broker, page, ...user });
      assert.deepEqual(faults, []);
    } catch (error) {
      console.log(await page.locator("body").innerText());
      throw error;
    } finally {
      await context.close();
      await broker.remove();
    }
  });
}

scenario(
  "the overview leads to the key that holds a group up, and follows its recovery",
  async ({ broker, page, open, sees, row }) => {
    await broker.send("orders", [{ id: "poison", orderKey: "customer-7" }]);
    const receipts = await broker.take("orders", "billing", 1);
    await broker.call("Broker/Nack", { receipts, delayMs: HOUR_MS });
    await broker.send("orders", Array(1200).fill({ orderKey: "customer-7" }));
    await open("");
    await sees("Retrying", row("groups", "billing"));
    await sees("1.2K", page.locator("figure", { hasText: "Lag" }).locator(".legend"));
    assert.ok(await page.locator("figure path.trace").count());

    await page.getByRole("link", { name: "billing" }).click();
    await sees("1,200", row("stuck keys", "customer-7"));
    await sees("Backing off", row("oldest unacked", "poison"));
    await page.getByRole("link", { name: "poison" }).first().click();
    await sees("Retrying", row("history", "billing"));

    await page.goBack();
    await sees("Stuck keys");
    await broker.call("Admin/PurgeTopic", { name: "orders" });
    await sees("Up to date");
  },
);

scenario(
  "a test message arrives as it was typed, and is found with its history",
  async ({ broker, page, open, sees, press, fill, row, dialog }) => {
    await open("topics");
    await press("Send a message");
    for (const [label, text] of Object.entries({
      Topic: "a b",
      Body: "café ☕",
      Tag: "paid",
      "Lookup keys": "k1 k2",
      Properties: "region = eu\n",
    })) {
      await dialog.getByLabel(label).fill(text);
    }
    await press("Send");
    await sees("not a valid topic name", dialog);
    await dialog.getByLabel("Topic").fill("a|b%41");
    await press("Send");
    await sees(/Sent \d+ to a\|b%41/);
    const got = JSON.parse(broker.cli(["consume", "a|b%41", "--group=g", "--count=1", "--json"]));
    assert.deepEqual(
      [got.body, got.tag, got.keys, got.properties],
      ["café ☕", "paid", ["k1", "k2"], { region: "eu" }],
    );

    await row("topics", "a|b%41").getByRole("link").first().click();
    await page.getByRole("link", { name: "Newest" }).click();
    await sees("café ☕");
    for (const [by, value] of [
      ["key", "k2"],
      ["time", "1h ago"],
      ["id", got.id],
    ]) {
      await page.getByLabel("By").selectOption(by);
      await fill("Value", value);
      await Promise.all([page.waitForResponse(/FindMessages/), press("Search")]);
      await sees("Acked", row("history", "g"));
    }
    await page.getByLabel("By").selectOption("time");
    await press("Search");
    await sees("is not a time");
  },
);

scenario("bodies, tags and names stay text on every page", async ({ broker, page, open, sees }) => {
  const text = `<img src=x onerror=alert(1)>"'&amp;`;
  const message = {
    id: text,
    body: `${text}\u202e`,
    tag: text,
    keys: ["<b>"],
    properties: { [text]: text },
  };
  await broker.send("t", [
    message,
    { ...message, orderKey: text },
    { ...message, delayMs: HOUR_MS },
  ]);
  await broker.send("t", [{ id: "bytes", body: [0xff, 0, 0x3c] }]);
  const receipts = await broker.take("t", "g", 3, { client: text });
  await broker.call("Broker/Nack", { receipts: receipts.slice(0, 1), reject: true });
  const search = `messages?${new URLSearchParams({ by: "id", value: text })}`;
  for (const path of [
    "groups/g",
    "timers",
    `topics/${encodeURIComponent("<img src=x>")}`,
    "letters/g",
    search,
  ]) {
    await open(path);
    await sees(path.startsWith("topics") ? "no topic" : text);
    assert.equal(await page.locator("main img").count(), 0);
  }
  await sees(`${text}\\u{202e}`);
  await open("messages?by=id&value=bytes");
  await sees("Binary: ff 00 3c");
  const [saved] = await Promise.all([
    page.waitForEvent("download"),
    page.getByText("Save body").click(),
  ]);
  assert.deepEqual([...readFileSync(await saved.path())], [0xff, 0, 0x3c]);
});

scenario(
  "a seek and a deletion name their target, and do nothing until they are confirmed",
  async ({ broker, page, open, sees, press, fill, dialog }) => {
    await broker.send("orders", [{}, {}, {}]);
    await broker.call("Broker/Ack", { receipts: await broker.take("orders", "billing", 3) });
    const lag = async () =>
      (await broker.call("Admin/GetGroup", { name: "billing" })).subscriptions[0].lag;
    await open("groups/billing");
    await press("Seek");
    await sees("Move group billing on topic orders?");
    await press("Cancel");
    assert.equal(await lag(), "0");
    await press("Seek");
    await fill("Time", "2020-01-02 03:04");
    await press("Seek", dialog);
    await sees("Moved billing to 2020-01-02 03:04:00. Its lag on orders is now 3.");
    await press("Seek");
    await dialog.getByLabel("Move to").selectOption("offset");
    await fill("Offset", "2");
    await press("Seek", dialog);
    await sees("is now 1.");
    assert.equal(await lag(), "1");

    await open("topics/orders");
    await sees("Topic with 1 queue");
    await press("Delete");
    await press("Delete", dialog);
    await sees("Type orders to go on.");
    assert.equal((await broker.call("Admin/ListTopics")).topics.length, 1);
    await fill("to confirm", "orders");
    await page.keyboard.press("Enter");
    await sees("There are no topics yet");
  },
);

scenario(
  "only the dead letters that were chosen are redriven or purged",
  async ({ broker, page, open, sees, press, row, dialog }) => {
    await broker.send(
      "t",
      ["one", "two", "three"].map((id) => ({ id, body: `body of ${id}` })),
    );
    await broker.call("Broker/Nack", { receipts: await broker.take("t", "g", 3), reject: true });
    await open("letters");
    await sees("3 messages");
    await row("groups", "g").getByRole("link").click();
    await page.getByLabel("Select two").check();
    await press("Redrive 1 selected");
    await sees("Redrive 1 dead letter of group g?");
    await press("Redrive", dialog);
    await sees("2 messages");
    assert.equal(broker.cli(["consume", "t", "--group=g", "--count=1"]), "body of two\n");

    await page.getByLabel("Select three").check();
    await press("Purge 1 selected");
    await press("Purge", dialog);
    await sees("1 message that");
    await broker.call("Admin/DeleteTopic", { name: "t" });
    await press("Redrive all");
    await press("Redrive", dialog);
    await sees("one: the group no longer reads");
  },
);

scenario(
  "transactions are settled and timers cancelled, each by its own row",
  async ({ broker, open, sees, press, row, dialog }) => {
    const halves = ["kept", "undone", "raced"].map((id) => ({ id, body: id }));
    const { placements } = await broker.send("t", halves, {
      transaction: { producerGroup: "shop" },
    });
    await broker.send("t", [
      { id: "soon", delayMs: HOUR_MS },
      { id: "late", delayMs: 2 * HOUR_MS },
    ]);
    await open("transactions");
    for (const [id, verb] of [
      ["kept", "Commit"],
      ["undone", "Roll back"],
    ]) {
      await press(verb, row("transactions", id));
      await press(verb, dialog);
      await row("transactions", id).waitFor({ state: "detached" });
    }
    await press("Commit", row("transactions", "raced"));
    const transaction = String(BigInt(placements[0].number) + 2n);
    await broker.call("Broker/Decide", {
      decisions: [{ transaction, verdict: "VERDICT_ROLLBACK" }],
    });
    await press("Commit", dialog);
    await sees("the first decision is final", dialog);
    await press("Cancel");
    assert.equal((await broker.call("Admin/GetTopic", { name: "t" })).messages, "1");
    assert.equal(broker.cli(["consume", "t", "--count=1"]), "kept\n");

    await open("timers");
    await press("Cancel", row("timers", "soon"));
    await press("Cancel timer");
    await sees("1 delayed message");
    const { timers } = await broker.call("Admin/ListTimers", { limit: 5 });
    assert.deepEqual(
      timers.map((timer) => timer.message.id),
      ["late"],
    );
  },
);

scenario(
  "a filter keeps its text and focus through updates, an outage and a restart",
  async ({ broker, page, open, sees, row }) => {
    await Promise.all(Array.from({ length: 60 }, (_, n) => broker.send(`topic-${n}`, [{}])));
    await open("topics");
    await sees("1–50 of 60");
    await page.getByLabel("Filter topics").pressSequentially("ic-59");
    await broker.kill();
    await sees("The broker does not answer. This is how things stood");
    await broker.start();
    await broker.send("topic-59", Array(76).fill({}));
    await row("topics", "topic-59").getByRole("cell", { name: "77", exact: true }).waitFor();
    assert.equal(await page.locator("tbody tr").count(), 1);
    assert.equal(await page.evaluate(() => document.activeElement.value), "ic-59");
  },
);

scenario(
  "a page of another site cannot drive the broker through the browser",
  async ({ broker, page }) => {
    const site = createServer((_, response) => response.end("another site")).listen(0, broker.host);
    await once(site, "listening");
    try {
      await page.goto(`http://${broker.host}:${site.address().port}/`);
      const outcomes = await page.evaluate(async (url) => {
        const request = {
          method: "POST",
          body: '{"name": "planted"}',
          headers: { "content-type": "application/json" },
        };
        const tries = ["cors", "no-cors"].map((mode) => fetch(url, { ...request, mode }));
        return (await Promise.allSettled(tries)).map((outcome) => outcome.status);
      }, `http://${broker.http}/api/Admin/CreateTopic`);
      assert.equal(outcomes[0], "rejected");
      assert.deepEqual(await broker.call("Admin/ListTopics"), { topics: [] });
    } finally {
      site.close();
      site.closeAllConnections();
    }
  },
);

scenario(
  "a user signs in, and sees and does only what its rights allow",
  async ({ broker, page, open, sees, press, fill, row, dialog }) => {
    await broker.send("payroll", [{}]);
    await broker.send("orders", [{}]);
    await broker.take("orders", "billing", 1);
    broker.addUser("ada", "--admin");
    const secret = broker.addUser("bo", "--consume=orders", "--group=billing");
    await open("");
    await fill("User", "bo");
    await fill("Secret", "a guess");
    await press("Sign in");
    await sees("The user or the secret is wrong");
    await fill("Secret", secret);
    await press("Sign in");
    await sees("Every group keeps up");
    await open("groups/billing");
    await sees("Oldest unacked messages");

    await open("topics");
    await page.reload();
    await row("topics", "orders").getByRole("link").first().click();
    await press("Purge");
    await fill("to confirm", "orders");
    await press("Purge", dialog);
    await sees("--admin-topic", dialog);
    assert.equal((await broker.call("Admin/GetTopic", { name: "orders" })).messages, "1");
    await open("topics");
    await sees("1 topic with");

    await press("Sign out");
    await sees("Sign in to Apogee");
    assert.equal(await page.evaluate(() => sessionStorage.length), 0);
  },
);

scenario(
  "a replica set's console follows its leader, and its metrics tell who is down",
  async ({ broker, page, sees, press, row, dialog }) => {
    const nodes = [1, 2, 3].map((id) =>
      Object.assign(new Broker(), { id, host: broker.host, http: `${broker.host}:0` }),
    );
    const peers = nodes.map(({ id, host }) => `${id}=${host}:${8100 + id}`).join(",");
    const metrics = async (node) => (await fetch(`http://${node.http}/metrics`)).text();
    try {
      await Promise.all(
        nodes.map((node) =>
          node.start(
            `--grpc=${node.host}:${8100 + node.id}`,
            `--node=${node.id}`,
            `--peers=${peers}`,
            "--election-timeout=2s",
          ),
        ),
      );
      await page.goto(`http://${nodes[0].http}/#/cluster`);
      await sees("Leader", page.getByRole("table"));
      const { leader } = await nodes[0].call("Cluster/GetCluster");
      const [first, second, third] = [...nodes.slice(leader - 1), ...nodes];
      first.cli(["send", "orders", "paid"]);
      assert.match(await metrics(first), /^apogee_topic_messages{topic="orders"} 1$/m);
      const ofFollower = await metrics(second);
      assert.match(ofFollower, /^apogee_set_leads 0$/m);
      assert.doesNotMatch(ofFollower, /orders|apogee_lag_messages/);

      await page.goto(`http://${second.http}/#/topics`);
      await sees("1 topic with");
      assert.equal(page.url(), `http://${first.http}/#/topics`);
      await page.getByRole("link", { name: "Cluster" }).click();
      await press("Hand over", row("nodes", second.grpc));
      await press("Hand over", dialog);
      await sees("Leader", row("nodes", second.grpc));

      await third.kill();
      await sees("Down", row("nodes", third.grpc));
      await sees("1 down");
      await shot(page, "cluster");
      const down = `apogee_set_member_up{node="${third.id}"} 0`;
      for (
        const until = Date.now() + DEADLINE_MS;
        !(await metrics(second)).includes(down);
        await setTimeout(100)
      ) {
        assert.ok(Date.now() < until, down);
      }
      await second.kill();
      await sees("There is no leader");
      await page.getByRole("link", { name: "Topics" }).click();
      await sees("This page returns once the set has a leader");
      await sees("the majority is gone");
      await shot(page, "leaderless");
    } finally {
      await Promise.all(nodes.map((node) => node.remove()));
    }
  },
);
