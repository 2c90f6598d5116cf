// The server's songs. A song keeps its row from one update to the next, so the keyboard keeps its place.

import { call, callForBlob } from "./api.js";
import { $, facts, report, setState, setText } from "./dom.js";
import { reportError } from "./errors.js";
import { cancel, openSong, openedId } from "./open_song.js";
import { fileNameOf, nameOf, originOf, stateOf, timeOf, titleOf } from "./song_text.js";
import { changed, isUnfinished, on, refresh } from "./sync.js";

const DOWNLOAD_MILLISECONDS = 60_000; // for the browser to take the file
const rows = new Map(); // by the song's id

const ACTIONS = {
  open(song) {
    openSong(song);
    markOpen();
    $("open-title").focus();
  },
  cancel,
  /** A plain link could not send the API key. */
  async download(song) {
    report("songs-status", `Fetching ${nameOf(song)}…`);
    const href = URL.createObjectURL(await callForBlob(`v1/songs/${song.id}/audio`));
    Object.assign(document.createElement("a"), { href, download: fileNameOf(song) }).click();
    setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MILLISECONDS);
    report("songs-status", "");
  },
  async delete(song) {
    if (!confirm(`Delete ${nameOf(song)} from the server? This cannot be undone.`)) return;
    await call(`v1/songs/${song.id}`, { method: "DELETE" });
    if (song.id === openedId()) openSong(null);
    await changed();
    report("songs-status", `Deleted ${nameOf(song)}.`);
  },
};

const part = (element, name) => element.querySelector(`.${name}`);

function newRow() {
  const row = { element: $("song-row").content.firstElementChild.cloneNode(true) };
  for (const [name, action] of Object.entries(ACTIONS)) {
    part(row.element, name).addEventListener("click", async () => {
      report("songs-status", "");
      try {
        await action(row.song);
      } catch (error) {
        reportError("songs-status", error);
        refresh();
      }
    });
  }
  return row;
}

function update(row, song) {
  const { element, song: before } = row;
  row.song = song;
  setText(part(element, "open"), titleOf(song));
  setText(part(element, "state"), stateOf(song));
  setText(part(element, "facts"), facts(song.style, `seed ${song.seed}`, originOf(song), timeOf(song)));
  part(element, "state").classList.toggle("error", song.status === "failed");
  for (const name in ACTIONS) {
    part(element, name).setAttribute("aria-label", `${name[0].toUpperCase()}${name.slice(1)} ${nameOf(song)}`);
  }
  setState(part(element, "download"), "hidden", song.status !== "completed", part(element, "open"));
  setState(part(element, "cancel"), "hidden", !isUnfinished(song), part(element, "open"));
  if (before && isUnfinished(before) && !isUnfinished(song) && song.id !== openedId()) {
    report("songs-status", `${nameOf(song)}: ${stateOf(song)}.`); // the open song announces itself
  }
}

function markOpen() {
  for (const [id, { element }] of rows) element.setAttribute("aria-current", id === openedId());
}

function remove(id) {
  const { element } = rows.get(id);
  const neighbour = element.nextElementSibling ?? element.previousElementSibling;
  setState(element, "hidden", true, neighbour ? part(neighbour, "open") : $("songs-title"));
  element.remove();
  rows.delete(id);
}

on("songs", (songs) => {
  const ids = new Set(songs.map(({ id }) => id));
  for (const id of rows.keys()) if (!ids.has(id)) remove(id);
  for (const [index, song] of songs.entries()) {
    if (!rows.has(song.id)) {
      rows.set(song.id, newRow());
      $("song-list").insertBefore(rows.get(song.id).element, $("song-list").children[index] ?? null);
    }
    update(rows.get(song.id), song);
  }
  markOpen();
  $("no-songs").hidden = songs.length > 0;
});
