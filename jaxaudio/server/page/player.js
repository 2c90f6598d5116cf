const WAV_HEADER_BYTES = 44;
const LEAD_SECONDS = 0.15; // the first piece is the shortest, and the next must arrive before it ends
const TYPES = { mp3: "audio/mpeg", opus: "audio/ogg", aac: "audio/aac", flac: "audio/flac" };

/** Plays speech and keeps it: WAV as it arrives, and any other format once it is whole. */
export class Player {
  constructor(rate, format, onSamples) {
    Object.assign(this, { rate, format, onSamples });
    this.chunks = [];
    this.bytes = this.samples = this.endsAt = 0;
    this.carried = new Uint8Array(0); // half a sample, where a chunk ended inside one
    this.context = new AudioContext({ sampleRate: rate }); // at another rate, each piece's edges would click
  }

  get streams() {
    return this.format === "wav";
  }

  add(chunk) {
    const body = chunk.subarray(Math.max(0, WAV_HEADER_BYTES - this.bytes));
    this.chunks.push(chunk);
    this.bytes += chunk.length;
    if (!this.streams) return;
    const joined = new Uint8Array(this.carried.length + body.length);
    joined.set(this.carried);
    joined.set(body, this.carried.length);
    const samples = Float32Array.from(new Int16Array(joined.buffer, 0, joined.length >> 1), (value) => value / 32768);
    this.carried = joined.subarray(2 * samples.length);
    if (samples.length) this.play(samples);
  }

  /** All of it has arrived. False if the browser cannot play the format. */
  async finish() {
    if (this.streams) return true;
    this.whole = new Blob(this.chunks, { type: TYPES[this.format] });
    const decoded = await this.context.decodeAudioData(await this.whole.arrayBuffer()).catch(() => null);
    if (decoded) this.play(decoded.getChannelData(0));
    return Boolean(decoded);
  }

  play(samples) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: this.rate });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    const now = this.context.currentTime;
    const start = this.endsAt > now ? this.endsAt : Math.round((now + LEAD_SECONDS) * this.rate) / this.rate;
    source.start(start);
    this.endsAt = start + buffer.duration;
    this.samples += samples.length;
    this.played = new Promise((resolve) => source.addEventListener("ended", resolve));
    this.onSamples(samples);
  }

  /** What can be saved so far, if anything. A stream's header gives no sizes, so the file gets them here. */
  async file() {
    if (!this.streams || !this.samples) return this.whole;
    const length = WAV_HEADER_BYTES + 2 * this.samples;
    const view = new DataView(await new Blob(this.chunks).slice(0, length).arrayBuffer());
    view.setUint32(4, length - 8, true);
    view.setUint32(WAV_HEADER_BYTES - 4, length - WAV_HEADER_BYTES, true);
    return new Blob([view], { type: "audio/wav" });
  }
}
