import { callForJson } from "./api.js";
import { $, onSubmit, report, reveal, setOptions } from "./dom.js";
import { fill, keep, keepFields, recall } from "./drafts.js";
import { reportError, requiredText, seedIn } from "./errors.js";
import { cancel, openSong, opened } from "./open_song.js";
import { asTyped, discardEdit, heldScore, showScore, wouldLoseEdit } from "./score.js";
import { changed, isUnfinished, on, refresh } from "./sync.js";

const FIELDS = { model: "song-model", style: "style", lyrics: "lyrics", cot: "cot", seed: "seed", abc: "score" };
const DOUBLE_PRESS_MILLISECONDS = 1000;

let isSending = false;
let last = { form: null, at: 0, id: null };

/** A score keeps the seed of its song, so that the edit is the only change. */
function readForm(withScore) {
  return {
    model: $("song-model").value,
    style: requiredText("style"),
    lyrics: requiredText("lyrics"),
    cot: withScore && $("cot").value === "off" ? "full" : $("cot").value,
    seed: seedIn("seed") || (withScore && heldScore().seed),
    abc: withScore ? requiredText("score") : null,
  };
}

/** With a seed, the same form would only make the same song again. Without one, it asks for another take. */
function isRepeat(json) {
  const song = opened()?.song;
  const isUnderWay = json.seed && song?.id === last.id && isUnfinished(song);
  return JSON.stringify(json) === last.form && (isUnderWay || performance.now() - last.at < DOUBLE_PRESS_MILLISECONDS);
}

/** The buttons stay enabled, so the keyboard stays where it is and more songs can be queued. */
async function submit(status, withScore) {
  if (isSending) return;
  for (const id of ["score-status", "song-form-status"]) report(id, "");
  isSending = true;
  try {
    const json = readForm(withScore);
    if (isRepeat(json)) return reveal("song-status");
    last = { form: JSON.stringify(json), at: performance.now(), id: null };
    json.seed ||= String(crypto.getRandomValues(new Uint32Array(1))[0]);
    report(status, "Sending…");
    const song = await callForJson("v1/songs", { json });
    last.id = song.id;
    openSong(song, json);
    report(status, "");
    reveal("song-status");
    changed();
  } catch (error) {
    last.form = null;
    reportError(status, error, FIELDS);
    if (!error.field) refresh(); // the song may have arrived all the same, or the model may have gone
  } finally {
    isSending = false;
  }
}

function copyToForm() {
  const { song, request } = opened();
  const isLost = (id, text) => $(id).value.trim() && $(id).value !== text;
  const lost = [
    isLost("style", request.style) && "style",
    isLost("lyrics", asTyped(request.lyrics)) && "lyrics",
    isLost("seed", request.seed) && "seed",
    wouldLoseEdit() && "edited score",
  ].filter(Boolean);
  if (lost.length && !confirm(`Replace your ${new Intl.ListFormat("en").format(lost)} with this song's?`)) return;
  for (const id of ["style", "lyrics", "seed"]) fill(id, request[id]);
  fill("cot", request.cot ?? "full");
  if ([...$("song-model").options].some(({ value }) => value === request.model)) fill("song-model", request.model);
  keep("with-score", song.id);
  discardEdit();
  const copied = request.abc ? "seed and score. Change Seed" : "seed. Empty Seed";
  report("song-form-status", `Copied, with the song's ${copied} to get another take.`);
  $("style").focus();
}

on("catalog", ({ models }) => {
  const names = models.filter(({ kind }) => kind === "song").map(({ id }) => [id, id]);
  setOptions($("song-model"), names, recall("song-model"));
  $("song-form").hidden = $("render").disabled = !names.length;
});
on("songs", (songs) => {
  $("song").hidden = $("songs").hidden = $("song-form").hidden && !songs.length;
});

keepFields("style", "lyrics", "song-model", "cot", "seed");
showScore();
onSubmit("song-form", () => submit("song-form-status", $("with-score").checked));
onSubmit("score-form", () => submit("score-status", true));
$("reuse").addEventListener("click", copyToForm);
$("cancel").addEventListener("click", () => {
  cancel(opened().song).catch((error) => reportError("song-form-status", error));
});
