import { callForJson } from "./api.js";
import { $, onSubmit, report, setOptions } from "./dom.js";
import { fill, keepFields, recall } from "./drafts.js";
import { reportError, requiredText, seedIn } from "./errors.js";
import { cancel, openSong, opened } from "./open_song.js";
import { asTyped, discardEdit, heldScore, showScore, wouldLoseEdit } from "./score.js";
import { changed, on, refresh } from "./sync.js";

const FIELDS = { model: "song-model", style: "style", lyrics: "lyrics", cot: "cot", seed: "seed", abc: "score" };
const DOUBLE_PRESS_MILLISECONDS = 1000;

let isSending = false;
let last = { form: null, at: 0 };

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

/** The buttons stay enabled, so the keyboard stays where it is and more songs can be queued. */
async function submit(withScore) {
  if (isSending) return;
  const status = withScore ? "score-status" : "song-form-status";
  for (const id of ["score-status", "song-form-status"]) report(id, "");
  isSending = true;
  try {
    const json = readForm(withScore);
    const form = JSON.stringify(json);
    if (form === last.form && performance.now() - last.at < DOUBLE_PRESS_MILLISECONDS) return;
    last = { form, at: performance.now() };
    json.seed ||= String(crypto.getRandomValues(new Uint32Array(1))[0]);
    report(status, "Sending…");
    openSong(await callForJson("v1/songs", { json }), json);
    report(status, "");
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
  const { request } = opened();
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
  discardEdit();
  report("song-form-status", "Copied, with the song's seed. Empty Seed to get another take.");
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
onSubmit("song-form", () => submit(false));
onSubmit("score-form", () => submit(true));
$("reuse").addEventListener("click", copyToForm);
$("cancel").addEventListener("click", () => {
  cancel(opened().song).catch((error) => reportError("song-form-status", error));
});
