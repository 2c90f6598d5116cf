// Small helpers for the document. Text from users or the server goes in through textContent and value, never as markup.

export const $ = (id) => document.getElementById(id);
export const sentences = (...parts) => parts.filter(Boolean).join(" ");
export const facts = (...parts) => parts.filter(Boolean).join(" · ");

/** Writing the same text again would make a screen reader repeat it, and would end a selection. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function report(id, message, isError = false) {
  setText($(id), message);
  $(id).classList.toggle("error", isError);
}

/** On a phone, the answer to a button is often off the screen. */
export const reveal = (id) => $(id).scrollIntoView({ block: "nearest" });

export function pauseAllBut(playing) {
  for (const player of document.querySelectorAll("audio")) if (player !== playing) player.pause();
}

/** A control that is hidden or disabled loses the keyboard, so `heir` takes it. */
export function setState(element, state, value, heir) {
  if (value && element.contains(document.activeElement)) heir.focus({ preventScroll: true });
  element[state] = value;
}

/** Chooses `wanted` if it is there. Equal options are left alone, since replacing them closes an open list. */
export function setOptions(select, pairs, wanted) {
  const present = [...select.options].map(({ textContent, value }) => [textContent, value]);
  if (JSON.stringify(present) !== JSON.stringify(pairs)) {
    select.replaceChildren(...pairs.map(([name, value]) => new Option(name, value)));
  }
  if (select.value !== wanted && pairs.some(([, value]) => value === wanted)) select.value = wanted;
}

export function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    for (const field of document.querySelectorAll("[aria-invalid]")) field.removeAttribute("aria-invalid");
    action();
  });
  $(id).addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    const isShortcut = event.ctrlKey || event.metaKey;
    if (isShortcut || (event.repeat && event.target.tagName !== "TEXTAREA")) event.preventDefault();
    if (isShortcut && !event.repeat) $(id).requestSubmit();
  });
}

/** Without a blob, it takes the last one away. */
export function offerFile(blob, name, player, link) {
  player.pause();
  URL.revokeObjectURL(link.href);
  if (blob) {
    player.src = link.href = URL.createObjectURL(blob);
    link.download = name;
  } else {
    player.removeAttribute("src");
    link.removeAttribute("href");
  }
}
