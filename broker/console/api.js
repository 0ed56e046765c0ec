// Calls the broker. `protocol.d.ts` has the types, and the `.proto` files their meaning.

/** Credentials last as long as their tab, and go with no request but these. */
const STORED = "apogee-credentials";

/** The broker's answer to a call that it refused. Status 0 means that it did not answer. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {ApiError} error
   */
  constructor(status, error) {
    super(error.message);
    this.status = status;
    this.error = error;
  }
}

/**
 * @template {keyof Calls} Method
 * @param {Method} method
 * @param {object} [request]
 * @param {string} [query]
 * @returns {Promise<Calls[Method]>}
 */
export async function call(method, request = {}, query = "") {
  const credentials = sessionStorage.getItem(STORED);
  const headers = new Headers({ "content-type": "application/json" });
  if (credentials) headers.set("authorization", `Basic ${credentials}`);
  const options = { method: "POST", headers, body: JSON.stringify(request) };
  const response = await fetch(`api/${method}${query}`, {
    ...options,
    signal: AbortSignal.timeout(60_000),
  }).catch(() => {
    throw new Refusal(0, { message: "The broker does not answer." });
  });
  const isJson = response.headers.get("content-type") === "application/json";
  const answer = isJson ? await response.json() : { message: await response.text() };
  if (!response.ok || !isJson) throw new Refusal(response.status, answer);
  return answer;
}

/**
 * Every group. A large broker's list is far smaller without its settings and zeros.
 * @returns {Promise<ListedGroup[]>}
 */
export async function listGroups() {
  const { groups = [] } = await call("Admin/ListGroups", {}, "?omit=defaults,settings");
  return groups.map(({ name, deadLetters = "0", ackRate = 0, subscriptions = [] }) => ({
    name,
    deadLetters,
    ackRate,
    subscriptions: subscriptions.map((own) => ({
      topic: own.topic,
      lag: own.lag ?? "0",
      lagAtLeast: own.lagAtLeast ?? false,
      leased: own.leased ?? "0",
      retrying: own.retrying ?? "0",
      stalled: own.stalled ?? "",
      members: own.members ?? [],
      oldestAgeMs: own.oldestAgeMs ?? "0",
    })),
  }));
}

/**
 * For a part of a page that some users have no right to see.
 * @template T
 * @param {Promise<T>} answer
 */
export const ifAllowed = (answer) =>
  answer.catch((error) => {
    if (error instanceof Refusal && error.status === 403) return null;
    throw error;
  });

/**
 * @param {string} user
 * @param {string} secret
 */
export const signIn = (user, secret) =>
  sessionStorage.setItem(STORED, toBase64(`${user}:${secret}`));

export const signOut = () => sessionStorage.removeItem(STORED);

/** The name that was signed in with, if any. */
export const user = () =>
  new TextDecoder().decode(fromBase64(sessionStorage.getItem(STORED) ?? "")).split(":")[0];

/** @param {string} text */
export const toBase64 = (text) =>
  btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));

/** @param {string} base64 */
export function fromBase64(base64) {
  const binary = atob(base64);
  return new Uint8Array(binary.length).map((_, place) => binary.charCodeAt(place));
}
