// The one song that is shown in full. All that it shows is cleared when another is opened.

import { call, callForBlob, callForJson, callForText } from "./api.js";
import { $, facts, offerFile, report, setState, setText } from "./dom.js";
import { keep, recall } from "./drafts.js";
import { explain } from "./errors.js";
import { offerScore } from "./score.js";
import { fileNameOf, fullStateOf, originOf, timeOf, titleOf } from "./song_text.js";
import { changed, isUnfinished, on, refresh } from "./sync.js";
import { Waveform } from "./waveform.js";

const RETRY_MILLISECONDS = 1000;
const DRAWING_RATE = 8000;

const waveform = new Waveform($("song-waveform"));
let shown = null; // the song, and its request, score and audio as they arrive
let isLost = false;

export const openedId = () => shown?.song.id;
export const opened = () => shown;

export async function cancel(song) {
  await call(`v1/songs/${song.id}/cancel`, { method: "POST" });
  await changed();
}

function draw() {
  const { song, request, score, audio, trouble } = shown;
  const text = score ?? request?.abc ?? "";
  const isWaiting = isUnfinished(song) || (song.status === "completed" && !audio && !trouble);
  setText($("open-title"), titleOf(song));
  setText($("open-facts"), facts(`Seed ${song.seed}`, song.model, originOf(song), timeOf(song)));
  if (isWaiting && (isLost || shown.isLost)) report("song-status", "The connection is lost. Trying again…", true);
  else if (trouble) report("song-status", trouble, true);
  else if (isWaiting && !isUnfinished(song)) report("song-status", "Fetching the audio…");
  else report("song-status", fullStateOf(song), song.status === "failed");
  $("progress").hidden = !isWaiting;
  if (song.progress?.total) $("progress").value = song.progress.done / song.progress.total;
  else $("progress").removeAttribute("value");
  setState($("song-result"), "hidden", !audio, $("open-title"));
  setState($("cancel"), "hidden", !isUnfinished(song), $("open-title"));
  setState($("reuse"), "hidden", !request || $("song-form").hidden, $("open-title"));
  for (const name of ["style", "lyrics"]) {
    setText($(`own-${name}`), request === null ? "Not kept" : (request?.[name] ?? ""));
  }
  setText($("own-score"), text || (isUnfinished(song) ? "None yet" : "None"));
  offerScore(song, text, request);
}

async function showAudio(mine) {
  const blob = await callForBlob(`v1/songs/${mine.song.id}/audio`, { signal: mine.leaving.signal });
  const decoder = new OfflineAudioContext(1, 1, DRAWING_RATE);
  const decoded = await decoder.decodeAudioData(await blob.arrayBuffer()).catch(() => null);
  if (shown !== mine) return;
  offerFile(blob, fileNameOf(mine.song), $("song-audio"), $("song-download"));
  if (decoded) waveform.add(decoded.getChannelData(0));
  mine.audio = true;
}

/** Fetches what the song has gained. Whatever a lost connection leaves out is fetched by a later call. */
async function fetchParts(mine) {
  if (mine.isFetching || mine.trouble) return;
  mine.isFetching = true;
  const [place, options] = [`v1/songs/${mine.song.id}`, { signal: mine.leaving.signal }];
  const orElse = (value) => (error) => (error.code === "file_not_found" ? value : Promise.reject(error));
  try {
    if (mine.request === undefined) mine.request = await callForJson(`${place}/request`, options).catch(orElse(null));
    if (mine.song.has_score) mine.score ??= await callForText(`${place}/score`, options).catch(orElse(""));
    if (shown === mine) draw();
    if (mine.song.status === "completed" && !mine.audio) await showAudio(mine);
    mine.isLost = false;
  } catch (error) {
    mine.isLost = error.isLost;
    if (error.code === "file_not_found") mine.trouble = explain(error).message;
    else if (shown === mine) setTimeout(refresh, RETRY_MILLISECONDS);
  }
  mine.isFetching = false;
  if (shown === mine) draw();
}

/** With null, no song is open. A `request` that is known already saves the wait for it. */
export function openSong(song, request) {
  if (song?.id !== openedId()) {
    shown?.leaving.abort();
    shown = song && { song, request, leaving: new AbortController() };
    offerFile(null, "", $("song-audio"), $("song-download"));
    waveform.clear();
    keep("open-song", song?.id ?? null);
  }
  setState($("open-song"), "hidden", !song, $("sing"));
  if (!song) return offerScore(null, "");
  shown.song = song;
  draw();
  fetchParts(shown);
}

on("songs", (songs) => {
  const song = songs.find(({ id }) => id === recall("open-song")) ?? null;
  if (shown && !song) report("song-form-status", `“${titleOf(shown.song)}” has been deleted.`);
  openSong(song);
});
on("trouble", (error) => {
  isLost = Boolean(error?.isLost);
  if (shown) draw();
});
