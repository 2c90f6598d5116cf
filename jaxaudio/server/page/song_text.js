// How a song is described. One that was kept without its request has no title or style.

import { explain } from "./errors.js";

const STAGES = {
  loading: "Loading the model…",
  waiting: "Waiting for its turn…",
  plan: "Stage 1 of 4: writing the score…",
  semantic: "Stage 2 of 4: composing the music…",
  latents: "Stage 3 of 4: shaping the sound…",
  audio: "Stage 4 of 4: making the audio…",
};
const WHEN = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

const wordsOf = (song) => song.title || song.style || "Untitled song";
export const titleOf = (song) => wordsOf(song) + (song.number > 1 ? ` (${song.number})` : "");
export const originOf = (song) => song.score_given && "from your score";
export const nameOf = (song) => `“${titleOf(song)}” (seed ${song.seed})`;
export const timeOf = (song) => WHEN.format(1000 * song.created_at).replaceAll(" ", "\u00a0");

export function fileNameOf(song) {
  const words = wordsOf(song).match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["song"];
  const number = song.number > 1 ? `(${song.number})` : "";
  return `${[...words.join("-")].slice(0, 50).join("")}${number}-${song.seed}.flac`;
}

export function stateOf(song) {
  if (song.status === "completed") return `Done: ${song.seconds.toFixed(1)} s`;
  return { cancelled: "Cancelled", failed: "Failed" }[song.status] ?? STAGES[song.stage] ?? song.stage;
}

export function fullStateOf(song) {
  if (song.status === "failed") return `Failed. ${explain(song.error).message}`;
  if (song.status === "cancelled") return "Cancelled.";
  if (song.status !== "completed") return stateOf(song);
  const cutShort = song.truncated ? ["It reached a length limit, so it may be cut short."] : [];
  return [`${stateOf(song)}.`, ...cutShort, ...song.warnings].join(" ");
}
