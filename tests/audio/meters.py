"""Judges of shaped audio that share no code with what shapes it."""

import io
from contextlib import suppress

import av
import numpy as np
import soundfile
from scipy.signal import resample_poly


def lufs(samples, rate):
    """By FFmpeg's `ebur128` filter, which puts its running figure on each frame."""
    layout, graph = "mono" if samples.ndim == 1 else "stereo", av.filter.Graph()
    source = graph.add_abuffer(format="flt", sample_rate=rate, layout=layout)
    graph.link_nodes(source, graph.add("ebur128", "metadata=1"), graph.add("abuffersink")).configure()
    frame = av.AudioFrame.from_ndarray(np.array(samples, np.float32, order="C").reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    graph.push(frame)
    with suppress(BlockingIOError):
        while True:
            figure = graph.pull().metadata["lavfi.r128.I"]
    return float(figure)


def true_peak(samples):
    return np.abs(resample_poly(samples, 8, 1)).max()


def read(content, format="wav"):
    """The samples and their rate. libsndfile decodes G.711, which is taken to be 8 kHz."""
    if format in ("ulaw", "alaw"):
        return soundfile.read(io.BytesIO(content), samplerate=8000, channels=1, format="RAW", subtype=format.upper())
    if format != "aac":
        return soundfile.read(io.BytesIO(content))
    with av.open(io.BytesIO(content)) as media:
        frames = list(media.decode(audio=0))
    return np.concatenate([frame.to_ndarray().T for frame in frames]).squeeze(), frames[0].sample_rate
