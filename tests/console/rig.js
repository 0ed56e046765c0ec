// Starts brokers and a browser for the console's tests. `APOGEE` names the binary.

import { execFileSync, spawn } from "node:child_process";
import { randomInt, randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

/** Only a failing test waits this long. */
export const DEADLINE_MS = 60_000;

export const launch = () =>
  chromium.launch({
    executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  });

export class Broker {
  folder = mkdtempSync(join(tmpdir(), "apogee-console-"));
  data = join(this.folder, "data");
  host = `127.${randomInt(1, 255)}.${randomInt(256)}.${randomInt(1, 255)}`;
  http = `${this.host}:0`;
  headers = { "content-type": "application/json" };

  /** Starts it, or starts it again at the same HTTP address. */
  async start(...flags) {
    const listeners = ["--remoting=off", `--http=${this.http}`];
    if (!flags.some((flag) => flag.startsWith("--grpc"))) listeners.push(`--grpc=${this.host}:0`);
    const words = ["serve", `--data=${this.data}`, "--segment-size=8MiB", "--log-level=warn"];
    this.process = spawn(process.env.APOGEE, [...words, ...listeners, ...flags], {
      stdio: ["ignore", "pipe", "inherit"],
    });
    const signal = AbortSignal.timeout(DEADLINE_MS);
    const [ready] = await once(createInterface(this.process.stdout), "line", { signal });
    [, this.grpc, this.http] = ready.match(/grpc=(\S+).* http=(\S+)/);
    return this;
  }

  async kill() {
    if (this.process?.kill("SIGKILL")) await once(this.process, "exit");
  }

  async remove() {
    await this.kill();
    rmSync(this.folder, { recursive: true });
  }

  cli(words) {
    const all = [...words, `--server=${this.grpc}`];
    return execFileSync(process.env.APOGEE, all, {
      encoding: "utf8",
      stdio: "pipe",
      env: this.environment,
    });
  }

  /** Adds a user, and returns its secret. The first is the one that the rig acts as from then on. */
  addUser(name, ...rights) {
    const [secret, file] = [randomUUID(), join(this.folder, name)];
    writeFileSync(file, secret, { mode: 0o600 });
    this.cli(["user", "add", name, `--new-secret-file=${file}`, ...rights]);
    this.headers.authorization ??= `Basic ${btoa(`${name}:${secret}`)}`;
    this.environment ??= { ...process.env, APOGEE_USER: name, APOGEE_SECRET: secret };
    return secret;
  }

  async call(method, request = {}) {
    const options = { method: "POST", headers: this.headers, body: JSON.stringify(request) };
    const response = await fetch(`http://${this.http}/api/${method}`, options);
    const answer = await response.json();
    if (!response.ok) throw new Error(`${method}: ${answer.message}`);
    return answer;
  }

  /** Sends messages whose bodies are text or bytes. */
  send(topic, messages, more = {}) {
    const encode = (own) => ({ ...own, body: Buffer.from(own.body ?? "").toString("base64") });
    return this.call("Broker/Send", { topic, batch: { messages: messages.map(encode) }, ...more });
  }

  /** Leases `count` messages, and returns their receipts. */
  async take(topic, group, count, more = {}) {
    const receipts = [];
    while (receipts.length < count) {
      const maxMessages = count - receipts.length;
      const request = { topic, group, maxMessages, waitMs: DEADLINE_MS, leaseMs: 600_000, ...more };
      const { messages } = await this.call("Broker/Receive", request);
      if (messages.length === 0) throw new Error(`${group} got no message of ${topic}`);
      receipts.push(...messages.map((message) => message.receipt));
    }
    return receipts;
  }
}
