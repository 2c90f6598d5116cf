// The score's editor. It shows the open song's score until the user edits it. From then on it holds the edit, whatever
// song is opened, until the user gives that up or a song has been made from it.

import { $, setState, setText } from "./dom.js";
import { keep, recall } from "./drafts.js";
import { nameOf } from "./song_text.js";

let open = { text: "" }; // the open song's score: its text, and the song's id, name, seed and words
const edit = () => (typeof recall("edit")?.text === "string" ? recall("edit") : null);

/** What the editor holds, and the song that it began from. */
export const heldScore = () => edit() ?? open;

function note() {
  const { text, id, name } = heldScore();
  if (!edit()) return text ? "This song's own score. Edit it and render it to make a new song." : "";
  if (id && id === open.id) return "You have edited this score. Render it to hear the change.";
  return `Your edit${name ? ` of ${name}` : ""} is kept here.${open.id ? " It is not the open song's score." : ""}`;
}

export function showScore() {
  const { text, seed, words } = heldScore();
  if ($("score").value !== text) $("score").value = text;
  setText($("score-note"), note());
  const differs = words && (words.style !== $("style").value || words.lyrics !== $("lyrics").value);
  const seeded = seed && !$("seed").value.trim() ? `, and seed ${seed}` : "";
  const caution = differs ? " They are not those that the score was written for." : "";
  setText($("render-hint"), `Uses the style and lyrics above${seeded}.${caution}`);
  setState($("with-score-field"), "hidden", !open.isGiven, $("sing"));
  $("with-score").checked = Boolean(open.isGiven) && recall("with-score") === open.id;
  setState($("discard"), "hidden", !edit(), $("score"));
  setState($("score-form"), "hidden", !edit() && !text, $("sing"));
}

/** A text area turns every line end into \n, so texts are compared in that form. */
export const asTyped = (text) => text.replace(/\r\n?/g, "\n");

export function offerScore(song, text, request) {
  if (song?.id !== open.id && edit()?.text.trim() === "") keep("edit", null);
  const words = request && { style: request.style.replace(/[\r\n]/g, ""), lyrics: asTyped(request.lyrics) };
  const about = song && { id: song.id, name: nameOf(song), seed: song.seed, words, isGiven: Boolean(request?.abc) };
  open = { text: asTyped(text), ...about };
  if (open.isGiven && edit()?.text === open.text) keep("edit", null); // the server has it now
  showScore();
}

export const wouldLoseEdit = () => Boolean(edit()?.text.trim()) && edit().text !== open.text;

export function discardEdit() {
  keep("edit", null);
  showScore();
}

$("score").addEventListener("input", () => {
  const [text, held] = [$("score").value, heldScore()];
  keep("edit", text && text === open.text && held.id === open.id ? null : { ...held, text });
  showScore();
});
$("discard").addEventListener("click", () => {
  if (!wouldLoseEdit() || confirm("Discard your edit of the score?")) discardEdit();
});
$("with-score").addEventListener("input", ({ target }) => keep("with-score", target.checked ? open.id : null));
$("song-form").addEventListener("input", showScore);
