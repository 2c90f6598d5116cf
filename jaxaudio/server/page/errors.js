// Errors in the page's words. The server's messages are written for programs, and name their fields and routes.

import { $, report, reveal, sentences, setText } from "./dom.js";
import { on } from "./sync.js";

const MAX_SEED = 2n ** 63n - 1n;
const BY_CODE = {
  invalid_api_key: "This server needs its API key. Enter it at the top of the page.",
  model_not_found: "The server no longer has this model. Choose another.",
  voice_not_found: "That voice is no longer on the server. Check Voice, and try again.",
  voice_exists: "A voice has this name already. Change Name, or delete that voice.",
  song_not_found: "That song is no longer on the server.",
  queue_full: "The server is busy with other work. Try again shortly.",
  interrupted: "The server stopped before the song was made. Copy it to the form to make it again.",
  unknown_url: "The page does not match the server. Reload it.",
};
// Advice about settings that the page does not have.
const REWORDINGS = [
  [/, or lower \w+\.max_tokens/, ""],
  [/Raise \w+\.min_tokens/, "Try another seed"],
  [/Lower \w+\.max_tokens, .*/, "Shorten the lyrics, or give the server more memory."],
  [/(?<=^|\. )[^.]*(?:GET|POST|DELETE) \/\S*[^.]*\.?/g, ""],
];

// What takes the place of an error once the server answers properly again.
const READY = "The server is ready now. Try again.";
const ONCE_PASSED = {
  lost: READY,
  stopping: READY,
  invalid_api_key: READY,
  model_not_found: "The server's models have changed. Check Model, and try again.",
};
const standing = new Map(); // the errors that are shown, by the id of their status line

const labelOf = (id) => $(id).labels[0].querySelector("span").textContent;

/** A mistake that the page finds itself. `words` follow the field's label. */
export const fieldError = (id, words) => Object.assign(new Error(`${labelOf(id)} ${words}`), { field: id });

export function requiredText(id) {
  if (!$(id).value.trim()) throw fieldError(id, "is empty. Fill it in first.");
  return $(id).value;
}

export function seedIn(id) {
  const seed = $(id).value.trim();
  if (/^\d{0,19}$/.test(seed) && BigInt(seed) <= MAX_SEED) return seed;
  throw fieldError(id, `must be a whole number from 0 to ${MAX_SEED}, or empty for a random one.`);
}

/** `fields` gives the id of the page's field for each of the server's. */
export function explain(error, fields = {}) {
  if (error.field) return error;
  const [first] = error.message.split(" ");
  const idOf = (name) => (Object.hasOwn(fields, name) ? fields[name] : undefined);
  const field = idOf(error.param) ?? idOf(first);
  if (BY_CODE[error.code]) return { field, message: BY_CODE[error.code] };
  const message = REWORDINGS.reduce((text, [from, to]) => text.replace(from, to), error.message).trim();
  if (idOf(first)) return { field, message: labelOf(idOf(first)) + message.slice(first.length) };
  if (field) return { field, message: `${labelOf(field)}: ${message.replaceAll("audio_sample", "the file")}` };
  return { message: sentences(message, error.isLost && "Check the connection, and try again.") };
}

export function reportError(id, error, fields) {
  const { field, message } = explain(error, fields);
  setText($(id), ""); // the same mistake made twice is announced twice
  report(id, message, true);
  reveal(id);
  standing.set(id, { id, field, message, oncePassed: ONCE_PASSED[error.isLost ? "lost" : error.code] });
  if (field) {
    $(field).setAttribute("aria-invalid", "true");
    $(field).setAttribute("aria-errormessage", id);
  }
}

/** Takes away each error for which `isOver` says that its cause has gone. */
export function clearErrors(isOver, noteFor = () => "") {
  for (const error of [...standing.values()].filter(isOver)) {
    standing.delete(error.id);
    if ($(error.id).textContent === error.message) report(error.id, noteFor(error));
    if (error.field) $(error.field).removeAttribute("aria-invalid");
  }
}

// An error about a field goes when that field changes, and any error of a card when its model does.
document.addEventListener("input", ({ target }) => {
  const isBeside = (id) => target.closest(".card").contains($(id));
  const isBlamed = ({ id, field, oncePassed }) => (field ? field === target.id : !oncePassed && isBeside(id));
  clearErrors((error) => isBlamed(error) || (target.id.endsWith("-model") && isBeside(error.id)));
});
on("trouble", (trouble) => {
  const noteFor = ({ oncePassed }) => oncePassed;
  if (!trouble) clearErrors(noteFor, noteFor);
});
