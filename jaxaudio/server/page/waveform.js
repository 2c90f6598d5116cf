/** The loudest sample of each short block, which is all that a drawing needs. */
export class Waveform {
  static BLOCK = 64;

  constructor(canvas) {
    this.canvas = canvas;
    this.clear();
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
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
