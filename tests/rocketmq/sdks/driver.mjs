// Makes the Node SDK's calls for the scenarios. driver.rs describes the commands.

import { EventEmitter, on } from "node:events";
import { createInterface } from "node:readline";
import { inspect } from "node:util";
import sdk from "rocketmq-client-nodejs";
import definitions from "rocketmq-client-nodejs/proto/apache/rocketmq/v2/definition_pb.js";

const { FilterType, TransactionResolution } = definitions;
const events = new EventEmitter();
const heard = on(events, "heard");
const asked = new Set();
const held = new Map();
let options, producer, simple;

const show = (message) => ({
  id: message.messageId,
  topic: message.topic,
  body: message.body.toString(),
  tag: message.tag,
  keys: message.keys,
  properties: Object.fromEntries(message.properties),
  group: message.messageGroup,
  due_ms: message.deliveryTimestamp?.getTime(),
  born_ms: message.bornTimestamp.getTime(),
  born_host: message.bornHost,
  attempt: message.deliveryAttempt,
  seen_ms: Date.now(),
});

async function check(message) {
  events.emit("heard", show(message));
  if (!asked.has(message.messageId)) {
    asked.add(message.messageId);
    return TransactionResolution.TRANSACTION_RESOLUTION_UNSPECIFIED;
  }
  const commits = message.body.toString().startsWith("commit");
  return commits ? TransactionResolution.COMMIT : TransactionResolution.ROLLBACK;
}

async function consume(message) {
  events.emit("heard", show(message));
  const body = message.body.toString();
  if (body.startsWith("hang")) await new Promise(() => {});
  return body.startsWith("fail") ? sdk.ConsumeResult.FAILURE : sdk.ConsumeResult.SUCCESS;
}

function consuming({ group, topics, expression, sql }) {
  const filter = new sdk.FilterExpression(expression, sql ? FilterType.SQL : FilterType.TAG);
  const subscriptions = new Map(topics.map((topic) => [topic, filter]));
  return { ...options, consumerGroup: group, subscriptions };
}

const commands = {
  configure({ endpoint, user, secret, namespace = "" }) {
    const sessionCredentials = user && { accessKey: user, accessSecret: secret };
    options = { endpoints: endpoint, namespace, sessionCredentials };
  },
  start_producer({ topics }) {
    producer = new sdk.Producer({ ...options, topic: topics, checker: { check } });
    return producer.startup();
  },
  async send({ body, group, due_ms, properties = {}, transaction, ...fields }) {
    const message = {
      ...fields,
      body: Buffer.from(body),
      messageGroup: group,
      deliveryTimestamp: due_ms && new Date(due_ms),
      properties: new Map(Object.entries(properties)),
    };
    const begun = transaction && producer.beginTransaction();
    const receipt = await producer.send(message, begun);
    if (transaction && transaction !== "open") await begun[transaction]();
    return { id: receipt.messageId, handle: receipt.recallHandle };
  },
  recall: async ({ topic, handle }) => (await producer.recallMessage(topic, handle)).messageId,
  start_simple(terms) {
    simple = new sdk.SimpleConsumer({ ...consuming(terms), awaitDuration: terms.wait_s * 1000 });
    return simple.startup();
  },
  async receive({ count, invisible_s }) {
    const messages = await simple.receive(count, invisible_s * 1000);
    for (const each of messages) held.set(`${each.messageId} ${each.deliveryAttempt}`, each);
    return messages.map(show);
  },
  ack: ({ id, attempt }) => simple.ack(held.get(`${id} ${attempt}`)),
  hide: ({ id, attempt, invisible_s }) =>
    simple.changeInvisibleDuration(held.get(`${id} ${attempt}`), invisible_s * 1000),
  start_push: (terms) =>
    new sdk.PushConsumer({ ...consuming(terms), messageListener: { consume } }).startup(),
  next: async () => (await heard.next()).value[0],
};

for await (const line of createInterface({ input: process.stdin })) {
  const [command, terms] = JSON.parse(line);
  try {
    console.log(JSON.stringify({ Ok: (await commands[command](terms)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ Err: inspect(error, { depth: 4 }) }));
  }
}
