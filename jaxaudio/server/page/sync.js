// Keeps the page in step with the server, through lost connections, restarts and changes made elsewhere.

import { call, callForList } from "./api.js";

const SOON_MILLISECONDS = 500;
const RETRY_MILLISECONDS = 1000;
const HEALTH_MILLISECONDS = 3000;
const IDLE_MILLISECONDS = 15_000;

const otherTabs = new BroadcastChannel("jaxaudio");
const events = new EventTarget();
let timer = null;
let turn = 0;
let readAllAt = -Infinity;

/** `name` is "catalog" (models and voices), "songs" or "trouble" (an error, or null once it has passed). */
export const on = (name, action) => events.addEventListener(name, ({ detail }) => action(detail));
const tell = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

export const isUnfinished = (song) => song.status === "queued" || song.status === "running";

async function poll() {
  clearTimeout(timer);
  const mine = ++turn; // an earlier reply may be older than a change that the user has just made
  const readsAll = performance.now() - readAllAt >= IDLE_MILLISECONDS;
  let lists, stopping;
  try {
    // A server that is stopping still finishes its songs, so they are still read.
    await call("health").catch((error) => (error.code === "stopping" ? (stopping = error) : Promise.reject(error)));
    const paths = ["v1/songs", ...(readsAll ? ["v1/models", "v1/audio/voices"] : [])];
    lists = await Promise.all(paths.map(callForList));
  } catch (error) {
    if (mine !== turn) return;
    readAllAt = -Infinity; // it may come back with other models
    if (error.code !== "invalid_api_key") timer = setTimeout(poll, RETRY_MILLISECONDS);
    return tell("trouble", error);
  }
  if (mine !== turn) return;
  const [songs, models, voices] = lists;
  if (readsAll) {
    readAllAt = performance.now();
    tell("catalog", { models, voices });
  }
  tell("songs", songs);
  tell("trouble", stopping);
  if (stopping || songs.some(isUnfinished)) timer = setTimeout(poll, SOON_MILLISECONDS);
  else if (!document.hidden) timer = setTimeout(poll, IDLE_MILLISECONDS);
}

export function refresh() {
  readAllAt = -Infinity;
  return poll();
}

/** This tab has changed something on the server. */
export function changed() {
  otherTabs.postMessage(null);
  return refresh();
}

setInterval(() => document.hidden || call("health").catch(refresh), HEALTH_MILLISECONDS);
otherTabs.addEventListener("message", refresh);
addEventListener("focus", refresh);
addEventListener("online", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
