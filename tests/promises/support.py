"""What the promises' tests share. The settings are those that the stored files were made with."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import numpy as np

import jaxaudio

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
# Relative to ROOT, since stored files record a model's name as it was given.
POCKET, COSY, YUE = (f"tests/packs/{family}/tiny" for family in ("pocket_tts", "cosyvoice3", "yue2"))
CONVERTED_FROM = "tests/packs/pocket_tts/tiny_custom"
RUNGS = {
    POCKET: "batch=1,2 capacity=96 prefill=24 prefill_rows=1 codec_frames=4 codec_rows=1",
    COSY: "batch=1 capacity=128 prefill=16 prefill_rows=1 frames=128 stream_frames=128 flow_rows=1 "
    "codec_frames=64 codec_rows=1",
    YUE: "batch=2 capacity=128 prefill=64 frames=32 codec_frames=48 top_k=128",
}
TRANSCRIPT = "Zoë said hello."
SPEECH = {"seed": 5, "force_seconds": 0.24}
SONG = {
    "style": "folk",
    "lyrics": "[Verse]\nla é",
    "seed": 3,
    "steps": 2,
    "force_seconds": 0.12,
    "abc_sampling": {"min_tokens": 6, "max_tokens": 6},
}
BATCHES = {"pocket_tts": (POCKET, "rows.csv"), "cosyvoice3": (COSY, "rows.csv"), "yue2": (YUE, "rows.jsonl")}


def load_tiny(name, **options):
    own = {"vae_tile_frames": 16} if name == YUE else {}
    return jaxaudio.load(ROOT / name, **{"weights": "f32", "rungs": RUNGS[name], **own, **options})


def recording(seconds=0.4, rate=16_000):
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.RandomState(0).standard_normal(len(time))
    return jaxaudio.Audio((0.3 * np.sin(2 * np.pi * 220 * time) + 0.05 * noise).astype(np.float32), rate)


def assert_same_sound(reference, samples):
    """To 40 dB, which leaves room for 16-bit files and for another processor's rounding."""
    assert np.shape(samples) == np.shape(reference)
    assert np.linalg.norm(samples - reference) < 0.01 * np.linalg.norm(reference)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@contextmanager
def serving(data, *flags):
    """A client of `jaxaudio serve`, on a free port of the loopback address."""
    command = [sys.executable, "-m", "jaxaudio", "serve", "--port", "0", "--weights", "f32", "--data", data, *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, cwd=ROOT, stderr=log) as server:

        def address():
            text = Path(log.name).read_text(encoding="utf-8", errors="replace")
            assert server.poll() is None, text
            return re.search(r"(http://127\.0\.0\.1:\d+)\s", text)

        try:
            with httpx2.Client(base_url=wait_for(address)[1], timeout=300, trust_env=False) as client:
                yield client
        finally:
            server.kill()
