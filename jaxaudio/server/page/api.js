// Calls to the server. Seeds are strings on the page, because they can be larger than JavaScript's numbers.

import { readKey } from "./drafts.js";

const LIST_TIMEOUT_MILLISECONDS = 10_000;

export const lostConnection = () => Object.assign(new Error("The server cannot be reached."), { isLost: true });

/** The server's error object as an Error, with its `code` and `param`. */
export const serverError = ({ message, code, param }) => Object.assign(new Error(message), { code, param });

/** For reading a reply, which fails in the browser's own words when the connection breaks. */
export function asLost(error) {
  throw error.name === "AbortError" ? error : lostConnection();
}

function withSeed({ seed, ...rest }) {
  const text = JSON.stringify(rest);
  return seed ? `${text.slice(0, -1)},"seed":${BigInt(seed)}}` : text;
}

/** Resolves to a successful response, and otherwise throws. */
export async function call(path, { json, ...options } = {}) {
  const key = readKey()?.replace(/[^!-~]/g, "?"); // headers throw on letters outside ASCII, which no valid key has
  const headers = new Headers(key ? { Authorization: `Bearer ${key}` } : {});
  if (json) {
    headers.set("Content-Type", "application/json");
    Object.assign(options, { method: "POST", body: withSeed(json) });
  }
  const response = await fetch(path, { cache: "no-store", ...options, headers }).catch(asLost);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  if (body.error?.message) throw serverError(body.error);
  if (body.status) throw serverError({ message: `The server is ${body.status}.`, code: body.status });
  // Any other reply is a proxy's.
  throw response.status >= 500 ? lostConnection() : new Error(`The server answered ${response.status}.`);
}

export const callForText = async (path, options) => (await call(path, options)).text().catch(asLost);
export const callForBlob = async (path, options) => (await call(path, options)).blob().catch(asLost);

export async function callForJson(path, options) {
  const exactSeed = (key, value, context) => (key === "seed" ? (context?.source ?? String(value)) : value);
  return JSON.parse(await callForText(path, options), exactSeed);
}

/** A connection can be lost without an error, so this gives up after a while. */
export const callForList = async (path) =>
  (await callForJson(path, { signal: AbortSignal.timeout(LIST_TIMEOUT_MILLISECONDS) })).data;

/** The server-sent events of a response. The server puts each on one line. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(asLost);
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}
