// What both halves of the page use. Text from users or the server goes in through textContent and value, never as markup.

export const $ = (id) => document.getElementById(id);
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function report(id, message, isError = false) {
  // Writing the same text again would make a screen reader repeat it.
  if ($(id).textContent !== message) $(id).textContent = message;
  $(id).classList.toggle("error", isError);
}

/** Resolves to a successful response. Otherwise throws the server's message, with its `status` if it answered. */
export async function call(path, { json, ...options } = {}) {
  const key = sessionStorage.getItem("key");
  const headers = new Headers(key ? { Authorization: `Bearer ${encodeHeader(key)}` } : {});
  if (json) {
    headers.set("Content-Type", "application/json");
    Object.assign(options, { method: "POST", body: JSON.stringify(json) });
  }
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// Headers throw on letters outside ASCII, which no valid key has.
const encodeHeader = (text) => text.replace(/[^!-~]/g, "?");

export const callForJson = async (path, options) => (await call(path, options)).json();

export function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
  $(id).addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      $(id).requestSubmit();
    }
  });
}

export function offerFile(blob, player, link) {
  URL.revokeObjectURL(link.href);
  player.src = link.href = URL.createObjectURL(blob);
}

/** The loudest sample of each short block, which is all that a drawing needs. */
export class Waveform {
  static BLOCK = 64;

  constructor(canvas) {
    this.canvas = canvas;
    this.clear();
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  clear() {
    this.peaks = [];
    this.count = 0;
    this.draw();
  }

  add(samples) {
    for (const sample of samples) {
      const block = Math.floor(this.count++ / Waveform.BLOCK);
      this.peaks[block] = Math.max(this.peaks[block] ?? 0, Math.abs(sample));
    }
    this.draw();
  }

  draw() {
    const { canvas, peaks } = this;
    const width = (canvas.width = Math.round(canvas.clientWidth * devicePixelRatio));
    const height = (canvas.height = Math.round(canvas.clientHeight * devicePixelRatio));
    const pen = canvas.getContext("2d");
    const loudest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
    const scale = (0.9 * height) / Math.max(0.05, loudest(peaks));
    pen.fillStyle = getComputedStyle(canvas).color;
    for (let x = 0; peaks.length && x < width; x++) {
      const start = Math.floor((x * peaks.length) / width);
      const end = Math.max(start + 1, Math.floor(((x + 1) * peaks.length) / width));
      const bar = Math.max(1, scale * loudest(peaks.slice(start, end)));
      pen.fillRect(x, (height - bar) / 2, 1, bar);
    }
  }
}
