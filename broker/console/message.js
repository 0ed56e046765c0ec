// One message: its envelope, its body, and what each group did with it.

import { fromBase64 } from "./api.js";
import { badge, button, card, facts, groupLink, h, topicLink } from "./dom.js";
import { bytes, relative, time, word } from "./format.js";
import { table } from "./table.js";

/** @import { Child, Tone } from "./dom.js" */

const TEXT_BYTES_MAX = 48 << 10;
const HEX_BYTES_MAX = 768;

/** @type {Record<string, Tone>} */
const TONES = {
  FATE_ACKED: "good",
  FATE_WAITING: "busy",
  FATE_LEASED: "busy",
  FATE_RETRYING: "warn",
  FATE_EXPIRED: "warn",
  FATE_DEAD_LETTERED: "bad",
  STATE_TIMER_PENDING: "busy",
  STATE_TRANSACTION_OPEN: "busy",
  STATE_TRANSACTION_PARKED: "warn",
};

/** @param {Found} found */
export function messageCard({ message: stored, state, dueAtMs, groups }) {
  const { message } = stored;
  const { origin } = message;
  const placed = state === "STATE_QUEUED" || state === "STATE_CLEARED";
  const properties = Object.entries(message.properties).sort();
  const envelope = facts([
    ["Topic", topicLink(stored.topic)],
    ["Place", placed && `queue ${stored.queue}, offset ${stored.offset}`],
    ["Stored", time(stored.storedAtMs)],
    ["Due", Number(dueAtMs) > 0 && time(dueAtMs)],
    ["Tag", message.tag],
    ["Keys", message.keys.join(", ")],
    ["Order key", message.orderKey],
    ["Priority", message.priority?.toString()],
    ["Sent from", message.bornHost],
    ["Came from", origin && [topicLink(origin.topic), " in ", groupLink(origin.group)]],
    ["Cause", origin && cause(origin)],
  ]);
  const history = table(
    `history of ${stored.topic} ${stored.queue} ${stored.offset} ${state}`,
    groups,
    [
      { label: "Group", cell: (own) => [groupLink(own.group), own.member && ` (${own.member})`] },
      { label: "Fate", cell: (own) => badge(TONES[own.fate] ?? "plain", word(own.fate, "FATE_")) },
      { label: "Held by", cell: (own) => own.holder },
      { label: "Failures", kind: "wide", cell: (own) => failures(own.failedAtMs) },
    ],
  );
  return card(
    [h("span.mono", {}, stored.id), badge(TONES[state] ?? "plain", word(state, "STATE_"))],
    [
      envelope,
      properties.length > 0 &&
        h(
          "div.chips",
          {},
          properties.map(([name, value]) => h("code", {}, h("b", {}, name), value)),
        ),
      h("pre.payload", {}, bodyText(stored, TEXT_BYTES_MAX)),
      groups.length > 0 && history,
    ],
    button(`Save body (${bytes(bodyBytes(stored))})`, () => save(stored)),
  );
}

/**
 * Why a message became a dead letter.
 * @param {NonNullable<StoredMessage["message"]["origin"]>} origin
 */
export const cause = ({ reason, attempts }) =>
  reason === "DEAD_REASON_ATTEMPTS"
    ? `Failed ${attempts === 1 ? "once" : `${attempts} times`}`
    : word(reason, "DEAD_REASON_");

/**
 * The start of a body: as text if it is UTF-8, and otherwise in hexadecimal.
 * @param {StoredMessage} stored
 * @param {number} limitBytes A multiple of 3
 * @returns {Child}
 */
export function bodyText(stored, limitBytes) {
  const { body, codec } = stored.message;
  const start = fromBase64(body.slice(0, (limitBytes / 3) * 4));
  if (start.length === 0) return h("span.faint", {}, "No body");
  /** @param {number} shown */
  const more = (shown) => shown < bodyBytes(stored) && h("span.faint", {}, " …");
  try {
    const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
    const text = decoder.decode(start, { stream: start.length < bodyBytes(stored) });
    if (codec === "CODEC_NONE") return [text, more(start.length)];
  } catch {
    // It is not text.
  }
  const pairs = Array.from(start.subarray(0, HEX_BYTES_MAX), (own) =>
    own.toString(16).padStart(2, "0"),
  );
  const kind =
    codec === "CODEC_NONE" ? "Binary" : `Compressed with ${word(codec, "CODEC_").toLowerCase()}`;
  return [h("span.faint", {}, `${kind}: `), pairs.join(" "), more(pairs.length)];
}

/** @param {StoredMessage} stored */
const bodyBytes = ({ message: { body } }) =>
  (body.length / 4) * 3 - Number(body.endsWith("=")) - Number(body.endsWith("=="));

/** @param {Long[]} times */
function failures(times) {
  const last = times.at(-1);
  const title = times.slice(-30).map(time).join("\n");
  return last && h("span", { title }, `${times.length}, the last `, relative(last));
}

/** @param {StoredMessage} stored */
function save({ id, message }) {
  const blob = new Blob([fromBase64(message.body)], { type: "application/octet-stream" });
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(blob), download: `${id}.bin` }).click();
  URL.revokeObjectURL(link.href);
}
