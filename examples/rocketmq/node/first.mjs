// Sends one message and receives it: node first.mjs [HOST:PORT]

import { Producer, SimpleConsumer } from "rocketmq-client-nodejs";

/** @type {import("rocketmq-client-nodejs").BaseClientOptions} */
const options = { endpoints: process.argv[2] ?? "localhost:8081", namespace: "" };

const producer = new Producer({ ...options, topic: "orders" });
await producer.startup();
await producer.send({ topic: "orders", body: Buffer.from("order 7 paid") });
await producer.shutdown();

const subscriptions = new Map([["orders", "*"]]);
const consumer = new SimpleConsumer({ ...options, consumerGroup: "billing", subscriptions });
await consumer.startup();
for (const message of await consumer.receive(16, 30_000)) {
  console.log(message.body.toString());
  await consumer.ack(message);
}
await consumer.shutdown();
