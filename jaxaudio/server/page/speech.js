import { $, Waveform, call, callForJson, offerFile, onSubmit, report } from "./common.js";

const WAV_HEADER_BYTES = 44;
const LEAD_SECONDS = 0.15; // the first piece is the shortest, and the next must arrive before it ends

const waveform = new Waveform($("speech-waveform"));
let models = [];
let voices = [];
let speaking = null;

/** Plays a WAV stream as it arrives, and keeps it. */
class Player {
  constructor(rate) {
    this.chunks = [];
    this.bytes = this.samples = this.endsAt = 0;
    this.carried = new Uint8Array(0); // half a sample, where a chunk ended inside one
    this.rate = rate;
    this.context = new AudioContext({ sampleRate: rate }); // at another rate, each piece's edges would click
  }

  add(chunk) {
    const body = chunk.subarray(Math.max(0, WAV_HEADER_BYTES - this.bytes));
    this.chunks.push(chunk);
    this.bytes += chunk.length;
    const joined = new Uint8Array(this.carried.length + body.length);
    joined.set(this.carried);
    joined.set(body, this.carried.length);
    const samples = Float32Array.from(new Int16Array(joined.buffer, 0, joined.length >> 1), (value) => value / 32768);
    this.carried = joined.subarray(2 * samples.length);
    if (samples.length) this.play(samples);
    return samples;
  }

  play(samples) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: this.rate });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    const now = this.context.currentTime;
    const start = this.endsAt > now ? this.endsAt : Math.round((now + LEAD_SECONDS) * this.rate) / this.rate;
    source.start(start);
    this.endsAt = start + buffer.duration;
    this.samples += samples.length;
    this.played = new Promise((resolve) => source.addEventListener("ended", resolve));
  }

  /** A stream's header gives no sizes, so the file gets them here. */
  async file() {
    const length = WAV_HEADER_BYTES + 2 * this.samples;
    const view = new DataView(await new Blob(this.chunks).slice(0, length).arrayBuffer());
    view.setUint32(4, length - 8, true);
    view.setUint32(WAV_HEADER_BYTES - 4, length - WAV_HEADER_BYTES, true);
    return new Blob([view], { type: "audio/wav" });
  }
}

async function stream(player, signal) {
  const started = performance.now();
  const json = {
    model: $("speech-model").value,
    input: $("text").value,
    voice: $("voice").value || null,
    speed: $("speed").valueAsNumber,
    instructions: $("instructions-field").hidden ? null : $("instructions").value,
    response_format: "wav",
  };
  const response = await call("v1/audio/speech", { json, signal });
  signal.throwIfAborted();
  $("first-audio").textContent = `${Math.round(performance.now() - started)} ms`; // the headers come with the audio
  $("speech-result").hidden = false;
  $("speech-file").hidden = true;
  waveform.clear();
  const reader = response.body.getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    waveform.add(player.add(part.value));
    const seconds = player.samples / player.rate;
    $("length").textContent = `${seconds.toFixed(1)} s`;
    $("pace").textContent = `${((1000 * seconds) / (performance.now() - started)).toFixed(1)}× real time`;
  }
  return decodeURIComponent(response.headers.get("X-Warning") ?? "");
}

async function speak() {
  speaking?.abort();
  const mine = (speaking = new AbortController());
  const stopped = new Promise((resolve) => mine.signal.addEventListener("abort", resolve));
  // Made before any wait: phones allow sound only straight from a tap.
  const player = new Player(models[$("speech-model").selectedIndex].sample_rate);
  $("speech-audio").pause();
  $("stop").disabled = false;
  report("speech-status", "Speaking…");
  const outcome = await stream(player, mine.signal).then(
    (warning) => [`Done. ${warning}`.trim()],
    (error) => (mine.signal.aborted ? ["Stopped."] : [error.message, true]),
  );
  if (speaking === mine) {
    if (player.samples) {
      offerFile(await player.file(), $("speech-audio"), $("speech-download"));
      $("speech-file").hidden = false;
    }
    report("speech-status", ...outcome);
  }
  await Promise.race([player.played, stopped]);
  player.context.close();
  if (speaking === mine) $("stop").disabled = true;
}

const selectedVoice = () => voices.find((voice) => voice.id === $("voice").value);

function offerDeletion() {
  $("delete-voice").disabled = selectedVoice()?.type !== "audio_sample";
}

async function listVoices(selected) {
  const model = models[$("speech-model").selectedIndex];
  $("instructions-field").hidden = !model.takes_instructions;
  $("transcript-field").hidden = !model.takes_transcript;
  voices = (await callForJson(`v1/audio/voices?${new URLSearchParams({ model: model.id })}`)).data;
  $("voice").replaceChildren(...voices.map(({ id, name }) => new Option(name, id, false, id === selected)));
  if (!voices.length) $("voice-form").closest("details").open = true;
  offerDeletion();
}

const reportingErrors = (action) => () => action().catch((error) => report("voice-status", error.message, true));

async function upload() {
  const body = new FormData();
  body.set("model", $("speech-model").value);
  body.set("name", $("voice-name").value);
  body.set("audio_sample", $("sample").files[0]);
  if (!$("transcript-field").hidden) body.set("transcript", $("transcript").value);
  report("voice-status", "Reading the voice…");
  const voice = await callForJson("v1/audio/voices", { method: "POST", body });
  await listVoices(voice.id);
  $("voice-form").reset();
  report("voice-status", [`Added ${voice.name}.`, ...voice.warnings].join(" "));
}

async function deleteVoice() {
  const { id, name } = selectedVoice();
  if (!confirm(`Delete the voice ${name}?`)) return;
  await call(`v1/audio/voices/${id}`, { method: "DELETE" });
  await listVoices();
  report("voice-status", `Deleted ${name}.`);
}

export async function showSpeech(served) {
  models = served;
  if (!models.length) return;
  $("speech-model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
  await listVoices();
  $("speech").hidden = false;
}

onSubmit("speech-form", speak);
onSubmit("voice-form", reportingErrors(upload));
$("stop").addEventListener("click", () => {
  speaking.abort();
  $("speak").focus();
});
$("speech-audio").addEventListener("play", () => speaking.abort());
$("speech-model").addEventListener("change", reportingErrors(listVoices));
$("voice").addEventListener("change", offerDeletion);
$("delete-voice").addEventListener("click", reportingErrors(deleteVoice));
$("sample").addEventListener("change", () => {
  $("voice-name").value ||= $("sample").files[0]?.name.replace(/\.[^.]*$/, "").slice(0, 100) ?? "";
});
