import { $, Waveform, call, callForJson, offerFile, onSubmit, pause, report } from "./common.js";

const POLL_MILLISECONDS = 400;
const STAGES = {
  loading: "Loading the model…",
  waiting: "Waiting for its turn…",
  plan: "Stage 1 of 4: writing the score…",
  semantic: "Stage 2 of 4: composing the music…",
  latents: "Stage 3 of 4: shaping the sound…",
  audio: "Stage 4 of 4: making the audio…",
};
const FIELDS = ["style", "lyrics", "song-model", "cot", "seed", "score"];

const waveform = new Waveform($("song-waveform"));
let watched = null; // the id of the song that is being made
let lastSeed = null;

function showBusy(isBusy) {
  const hadFocus = ["sing", "render", "cancel"].includes(document.activeElement.id);
  $("sing").disabled = $("render").disabled = isBusy;
  $("progress").hidden = !isBusy;
  $("cancel").disabled = true; // until there is a song to cancel
  // A disabled button loses the keyboard. Cancel does not take it, since a second Enter would end the song.
  if (hadFocus) $(isBusy ? "lyrics" : "sing").focus({ preventScroll: true });
}

function showProgress({ stage, progress }) {
  report("song-status", STAGES[stage] ?? stage);
  if (progress.total) $("progress").value = progress.done / progress.total;
  else $("progress").removeAttribute("value");
}

async function showAudio(song) {
  const blob = await (await call(`v1/songs/${song.id}/audio`)).blob();
  offerFile(blob, $("song-audio"), $("song-download"));
  $("song-result").hidden = false;
  const decoded = await new OfflineAudioContext(1, 1, 8000).decodeAudioData(await blob.arrayBuffer());
  waveform.clear();
  waveform.add(decoded.getChannelData(0));
  const cutShort = song.truncated ? ["It reached a length limit, so it may be cut short."] : [];
  const done = `Done: ${song.seconds.toFixed(1)} s, seed ${song.seed}.`;
  report("song-status", [done, ...cutShort, ...song.warnings].join(" "));
}

async function watch(id, wantsScore) {
  watched = id;
  $("cancel").disabled = false;
  for (;;) {
    const song = await callForJson(`v1/songs/${id}`);
    lastSeed = song.seed;
    if (song.has_score && wantsScore) {
      $("score").value = await (await call(`v1/songs/${id}/score`)).text();
      $("score-form").hidden = wantsScore = false;
    }
    if (song.status === "completed") return showAudio(song);
    if (song.status === "cancelled") return report("song-status", "Cancelled.");
    if (song.status === "failed") throw new Error(song.error.message);
    showProgress(song);
    await pause(POLL_MILLISECONDS);
  }
}

async function whileBusy(action) {
  if ($("sing").disabled) return;
  showBusy(true);
  await action().catch((error) => report("song-status", error.message, true));
  showBusy(false);
}

/** An edited score keeps the last seed, so that the edit is the only change. */
async function submit(score) {
  const fresh = crypto.getRandomValues(new Uint32Array(1))[0];
  const json = {
    model: $("song-model").value,
    style: $("style").value,
    lyrics: $("lyrics").value,
    cot: score && $("cot").value === "off" ? "full" : $("cot").value,
    seed: $("seed").value ? $("seed").valueAsNumber : score ? lastSeed : fresh,
    abc: score,
  };
  report("song-status", "Sending…");
  const { id } = await callForJson("v1/songs", { json });
  const fields = Object.fromEntries(FIELDS.map((field) => [field, $(field).value]));
  sessionStorage.setItem("song", JSON.stringify({ id, fields }));
  await watch(id, !score);
}

/** A song takes minutes, so reloading the page picks it up again. */
export function showSongs(models) {
  if (!models.length) return;
  $("song-model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
  $("song").hidden = false;
  const earlier = JSON.parse(sessionStorage.getItem("song"));
  if (!models.some(({ id }) => id === earlier?.fields["song-model"])) return;
  for (const field of FIELDS) $(field).value = earlier.fields[field];
  whileBusy(() => watch(earlier.id, true));
}

onSubmit("song-form", () => whileBusy(() => submit(null)));
onSubmit("score-form", () => whileBusy(() => submit($("score").value)));
$("cancel").addEventListener("click", () => {
  call(`v1/songs/${watched}/cancel`, { method: "POST" }).catch((error) => report("song-status", error.message, true));
});
