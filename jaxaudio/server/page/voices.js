// The speech models and their voices.

import { call, callForJson } from "./api.js";
import { $, onSubmit, report, reveal, sentences, setOptions, setState, setText } from "./dom.js";
import { keep, keepFields, recall } from "./drafts.js";
import { clearErrors, fieldError, reportError, requiredText } from "./errors.js";
import { changed, on, refresh } from "./sync.js";

const FIELDS = { audio_sample: "sample", name: "voice-name", transcript: "transcript", model: "speech-model" };

let models = [];
let voices = [];
let isUploading = false;
let deletedHere = null;

export const selectedModel = () => models.find(({ id }) => id === $("speech-model").value);
const ownVoices = () => voices.filter(({ model }) => model === $("speech-model").value);
export const selectedVoice = () => ownVoices().find(({ id }) => id === $("voice").value);

function show() {
  const model = selectedModel();
  const own = ownVoices();
  const takesFilesOnly = model.can_clone === false;
  setOptions($("voice"), own.map(({ name, id }) => [name, id]), recall("voice"));
  $("instructions-field").hidden = !model.takes_instructions;
  $("transcript-field").hidden = !model.takes_transcript;
  $("sample-hint").hidden = !takesFilesOnly;
  const cloners = models.filter(({ can_clone }) => can_clone).map(({ id }) => id);
  setText($("cloners"), cloners.length ? `For a recording, choose the model ${cloners.join(" or ")}.` : "");
  setText($("sample-label"), takesFilesOnly ? "Voice file" : "Recording or voice file");
  if (own.length) clearErrors(({ field }) => field === "voice");
  else $("voices").open = true;
  setState($("delete-voice"), "disabled", selectedVoice()?.type !== "audio_sample", $("upload"));
}

on("catalog", (catalog) => {
  const before = selectedVoice();
  models = catalog.models.filter(({ kind }) => kind === "speech");
  voices = catalog.voices;
  $("speech").hidden = !models.length;
  if (!models.length) return;
  setOptions($("speech-model"), models.map(({ id }) => [id, id]), recall("speech-model"));
  show();
  const now = selectedVoice();
  if (before && before.id !== deletedHere && !voices.some(({ id }) => id === before.id)) {
    const gone = `The voice ${before.name} is no longer on the server.`;
    report("speech-status", sentences(gone, now && `Voice is now ${now.name}.`));
  }
});

async function upload() {
  const [file] = $("sample").files;
  if (!file) throw fieldError("sample", "is missing. Choose a file first.");
  const body = new FormData();
  body.set("model", $("speech-model").value);
  body.set("name", requiredText("voice-name"));
  body.set("audio_sample", file);
  if (!$("transcript-field").hidden) body.set("transcript", $("transcript").value);
  report("voice-status", "Reading the voice…");
  const voice = await callForJson("v1/audio/voices", { method: "POST", body });
  keep("voice", voice.id);
  await changed();
  $("voice-form").reset();
  for (const id of ["voice-name", "transcript"]) keep(id, "");
  report("voice-status", sentences(`Added ${voice.name}.`, ...voice.warnings));
  reveal("voice-status");
}

async function deleteVoice() {
  const { id, name } = selectedVoice();
  if (!confirm(`Delete the voice ${name}?`)) return;
  deletedHere = id;
  await call(`v1/audio/voices/${id}`, { method: "DELETE" });
  await changed();
  report("voice-status", `Deleted ${name}.`);
}

function fail(error) {
  if (error.code === "request_too_large") {
    const limit = error.message.match(/\d+ MiB/);
    error = fieldError("sample", `is over this server's limit of ${limit}. Choose a smaller one.`);
  }
  reportError("voice-status", error, FIELDS);
  if (!error.field) refresh();
}

keepFields("speech-model", "voice", "voice-name", "transcript");
onSubmit("voice-form", async () => {
  if (isUploading) return;
  isUploading = true;
  await upload().catch(fail);
  isUploading = false;
});
$("speech-model").addEventListener("change", show);
$("voice").addEventListener("change", show);
$("delete-voice").addEventListener("click", () => deleteVoice().catch(fail));

let suggestedName = "";
$("sample").addEventListener("change", () => {
  if (!["", suggestedName].includes($("voice-name").value)) return;
  $("voice-name").value = suggestedName = $("sample").files[0]?.name.replace(/\.[^.]*$/, "").slice(0, 100) ?? "";
});
