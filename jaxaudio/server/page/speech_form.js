import { call, eventsOf, lostConnection, serverError } from "./api.js";
import { $, offerFile, onSubmit, pauseAllBut, report, sentences, setState, setText } from "./dom.js";
import { fill, keepFields } from "./drafts.js";
import { fieldError, reportError, requiredText, seedIn } from "./errors.js";
import { Player } from "./player.js";
import { refresh } from "./sync.js";
import { selectedModel, selectedVoice } from "./voices.js";
import { Waveform } from "./waveform.js";

const FIELDS = {
  input: "text",
  model: "speech-model",
  voice: "voice",
  speed: "speed",
  seed: "speech-seed",
  instructions: "instructions",
  response_format: "format",
};
const CUT_SHORT = "The speech was cut short: it reached a length limit. Try another seed, or shorter sentences.";
const SERVERS_CUT_SHORT = /[^.]*length limit[^.]*\./;

const waveform = new Waveform($("speech-waveform"));
let speaking = null;

const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

function readForm() {
  const { validity, min, max, valueAsNumber: speed } = $("speed");
  if (!validity.valid) throw fieldError("speed", `must be a number from ${min} to ${max}.`);
  if (!selectedVoice()) throw fieldError("voice", "is empty: this model has none. Add one under Your voices.");
  return {
    model: $("speech-model").value,
    input: requiredText("text"),
    voice: $("voice").value,
    speed,
    seed: seedIn("speech-seed"),
    instructions: $("instructions-field").hidden ? null : $("instructions").value,
    response_format: $("format").value,
    stream_format: "sse", // only events can say that a stream was cut short
  };
}

function newPlayer(format) {
  const started = performance.now();
  const player = new Player(selectedModel().sample_rate, format, (samples) => {
    if (speaking.player !== player) return;
    const [seconds, waited] = [player.samples / player.rate, performance.now() - started];
    if (player.samples === samples.length) setText($("first-audio"), `${Math.round(waited)} ms`);
    setText($("length"), `${seconds.toFixed(1)} s`);
    setText($("pace"), `${((1000 * seconds) / waited).toFixed(1)}× real time`);
    waveform.add(samples);
  });
  return player;
}

/** Resolves to what the user is told. */
async function receive(json, player, signal) {
  const response = await call("v1/audio/speech", { json: { ...json, stream: player.streams }, signal });
  signal.throwIfAborted();
  setText($("seed-used"), response.headers.get("X-Seed"));
  $("speech-result").hidden = false;
  const warning = decodeURIComponent(response.headers.get("X-Warning") ?? "").replace(SERVERS_CUT_SHORT, "").trim();
  for await (const event of eventsOf(response)) {
    if (event.type === "error") throw serverError(event.error);
    if (event.type === "speech.audio.delta") player.add(fromBase64(event.audio));
    if (event.type === "speech.audio.done") {
      const unplayed = (await player.finish()) ? "" : "This browser cannot play the format, but you can download it.";
      return sentences(event.truncated ? CUT_SHORT : "Done.", warning, unplayed);
    }
  }
  throw lostConnection();
}

function clearResult() {
  setState($("speech-result"), "hidden", true, $("speak"));
  $("speech-file").hidden = true;
  offerFile(null, "", $("speech-audio"), $("speech-download"));
  for (const id of ["first-audio", "length", "pace"]) setText($(id), "–");
  waveform.clear();
}

async function speak() {
  const json = readForm();
  speaking?.abort();
  pauseAllBut(null);
  const mine = (speaking = new AbortController());
  const stopped = new Promise((resolve) => mine.signal.addEventListener("abort", resolve));
  const player = (mine.player = newPlayer(json.response_format)); // before any wait: phones allow sound only from a tap
  clearResult();
  $("stop").disabled = false;
  report("speech-status", player.streams ? "Speaking…" : "Making the file…");
  const outcome = await receive(json, player, mine.signal).catch((error) => (mine.signal.aborted ? "Stopped." : error));
  const file = await player.file();
  if (outcome instanceof Error) refresh(); // the voice, the model or the key may have gone
  if (speaking === mine) {
    if (file) {
      offerFile(file, `speech-${$("seed-used").textContent}.${player.format}`, $("speech-audio"), $("speech-download"));
      setText($("speech-download"), `Download ${$("format").querySelector(`[value=${player.format}]`).text}`);
      $("speech-file").hidden = false;
    }
    if (outcome instanceof Error) reportError("speech-status", outcome, FIELDS);
    else report("speech-status", outcome, outcome.startsWith(CUT_SHORT));
  }
  await Promise.race([player.played, stopped]);
  player.context.close();
  if (speaking === mine) setState($("stop"), "disabled", true, $("speak"));
}

keepFields("text", "speed", "speech-seed", "format", "instructions");
onSubmit("speech-form", () => speak().catch((error) => reportError("speech-status", error)));
$("stop").addEventListener("click", () => speaking.abort());
for (const player of document.querySelectorAll("audio")) {
  player.addEventListener("play", () => {
    speaking?.abort();
    pauseAllBut(player);
  });
}
$("reuse-seed").addEventListener("click", () => {
  fill("speech-seed", $("seed-used").textContent);
  $("speech-seed").focus();
});
