import { $, call, callForJson, onSubmit, pause, report } from "./common.js";
import { showSongs } from "./songs.js";
import { showSpeech } from "./speech.js";

async function untilWarm() {
  for (;;) {
    try {
      return await call("health");
    } catch (error) {
      report("server-status", error.status ? "Warming up…" : error.message, !error.status);
      await pause(1000);
    }
  }
}

async function open() {
  await untilWarm();
  try {
    const { data: models } = await callForJson("v1/models");
    $("key-form").hidden = true;
    await showSpeech(models.filter((model) => model.kind === "speech"));
    showSongs(models.filter((model) => model.kind === "song"));
    report("server-status", "Ready");
  } catch (error) {
    const needsKey = error.status === 401;
    const wasWrong = needsKey && sessionStorage.getItem("key") !== null;
    const aboutKey = wasWrong ? "That key is not right." : "This server needs its API key.";
    report("server-status", needsKey ? aboutKey : error.message, wasWrong || !needsKey);
    $("key-form").hidden = !needsKey;
    $("key").focus();
  }
}

onSubmit("key-form", () => {
  sessionStorage.setItem("key", $("key").value.trim());
  open();
});
open();
