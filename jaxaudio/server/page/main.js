import { $, onSubmit, report, setState } from "./dom.js";
import { keepKey, readKey } from "./drafts.js";
import "./song_form.js";
import "./song_list.js";
import "./speech_form.js";
import { on, refresh } from "./sync.js";

function askForKey() {
  const wasWrong = Boolean(readKey());
  report("server-status", wasWrong ? "That key is not right." : "This server needs its API key.", wasWrong);
  if (!$("key-form").hidden) return;
  $("key-form").hidden = false;
  if (document.activeElement === document.body) $("key").focus(); // never from a field that is being typed in
}

on("trouble", (error) => {
  if (error?.code === "invalid_api_key") return askForKey();
  if (error?.code === "starting") return report("server-status", "Warming up…");
  if (error?.code === "stopping") return report("server-status", "Stopping… It takes no new work.");
  if (error) return report("server-status", `${error.message} Trying again…`, true);
  setState($("key-form"), "hidden", true, $($("speech").hidden ? "style" : "text"));
  report("server-status", "Ready");
});

onSubmit("key-form", () => {
  keepKey($("key").value.trim());
  report("server-status", "Checking the key…");
  refresh();
});
refresh();
