// What the browser keeps. Each tab has its own copy of every value, in sessionStorage, so that no tab overwrites
// another's. localStorage has the latest from any tab, and is only what a new tab starts from.

import { $ } from "./dom.js";

const PREFIX = "jaxaudio.1."; // the number is the format's version
const values = new Map();

/** Storage may be full or forbidden. The page then works from memory. */
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

function write(storage, name, value) {
  try {
    window[storage].setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    $("storage-status").hidden = false;
  }
}

const read = (storage, name) => attempt(() => JSON.parse(window[storage].getItem(PREFIX + name) ?? ""));

export function recall(name) {
  if (!values.has(name)) {
    const own = read("sessionStorage", name);
    values.set(name, own === undefined ? (read("localStorage", name) ?? null) : own);
    write("sessionStorage", name, values.get(name));
  }
  return values.get(name);
}

export function keep(name, value) {
  // A tab that clears its own value leaves alone what another has kept since.
  const isShared = value || JSON.stringify(read("localStorage", name)) === JSON.stringify(recall(name));
  values.set(name, value);
  write("sessionStorage", name, value);
  if (isShared) write("localStorage", name, value);
}

export function fill(id, value) {
  $(id).value = value;
  keep(id, $(id).value);
}

export function keepFields(...ids) {
  for (const id of ids) {
    const field = $(id);
    const value = recall(id);
    const fits = !field.options || [...field.options].some((option) => option.value === value);
    if (typeof value === "string" && fits) field.value = value;
    field.addEventListener("input", () => keep(id, field.value));
  }
}

// The API key stays in its tab.
let key = attempt(() => sessionStorage.getItem("key"));
export const readKey = () => key;
export function keepKey(value) {
  key = value;
  attempt(() => sessionStorage.setItem("key", value));
}

// The format without a version: a tab's last song, and its form when that was sent.
attempt(() => {
  const { id, fields: { score, ...fields } } = JSON.parse(sessionStorage.getItem("song"));
  if (read("sessionStorage", "open-song") !== undefined) return;
  const edit = score ? { text: score } : null;
  const kept = { ...fields, edit, "open-song": id };
  for (const [name, value] of Object.entries(kept)) write("sessionStorage", name, value);
});
