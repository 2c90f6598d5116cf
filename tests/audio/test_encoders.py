import io
import itertools
import struct
import wave

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio.audio.encoders import FORMATS, G711, StreamEncoder, encode, to_int16
from jaxaudio.errors import JaxAudioError

LOSSY = ("mp3", "opus", "aac")


def chirp(rate, channels=1, seconds=1.5):
    time = np.arange(round(rate * seconds)) / rate
    waves = [0.5 * np.sin(2 * np.pi * (200 + 300 * (1 + side) * time) * time) for side in range(channels)]
    return np.stack(waves, axis=1).squeeze().astype(np.float32)


def streamed(samples, rate, format, cuts):
    encoder = StreamEncoder(format, rate, 1 if samples.ndim == 1 else 2)
    return [*map(encoder.write, np.split(samples, cuts)), encoder.close()]


def decoded(content, rate, channels):
    resampler = av.AudioResampler("flt", "mono" if channels == 1 else "stereo", rate)
    with av.open(io.BytesIO(content)) as media:
        frames = itertools.chain.from_iterable(map(resampler.resample, [*media.decode(audio=0), None]))
        return np.concatenate([frame.to_ndarray().reshape(-1, channels) for frame in frames])


@pytest.mark.parametrize("format", LOSSY)
@pytest.mark.parametrize(("rate", "channels"), [(24_000, 1), (48_000, 2), (22_050, 1)])
def test_a_lossy_stream_holds_every_sample(format, rate, channels):
    samples = chirp(rate, channels)
    heard = decoded(b"".join(streamed(samples, rate, format, range(1920, len(samples), 1920))), rate, channels)
    spare = len(heard) - len(samples)
    assert 0 <= spare < 0.1 * rate
    for wanted, got in zip(samples.reshape(-1, channels).T, heard.T, strict=True):
        delay = np.correlate(got[: spare + 4000], wanted[:4000]).argmax()
        for part in (slice(0, 1000), slice(-1000, None)):
            assert np.corrcoef(wanted[part], got[delay : delay + len(wanted)][part])[0, 1] > 0.95


@pytest.mark.parametrize("format", ["wav", "flac"])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_lossless_stream_is_exact(format, channels):
    samples = chirp(24_000, channels)
    heard = decoded(b"".join(streamed(samples, 24_000, format, [1, 1, 5000])), 24_000, channels)
    assert np.array_equal(heard.squeeze() * 32768, to_int16(samples))


@pytest.mark.parametrize("format", FORMATS)
@given(cuts=st.lists(st.integers(0, 4800), max_size=5).map(sorted))
def test_where_the_pieces_are_cut_changes_no_byte(format, cuts):
    samples = chirp(24_000, seconds=0.2)
    assert b"".join(streamed(samples, 24_000, format, cuts)) == b"".join(streamed(samples, 24_000, format, []))


@pytest.mark.parametrize("format", FORMATS)
def test_sound_leaves_the_encoder_within_half_a_second(format):
    early = StreamEncoder(format, 24_000).write(chirp(24_000, seconds=0.5))
    assert len(early) > 2400 if format in ("pcm", *G711) else len(decoded(early, 24_000, 1)) > 2400


def test_a_wav_stream_has_one_header_without_sizes():
    samples = chirp(24_000)
    content = b"".join(streamed(samples, 24_000, "wav", [100, 200]))
    assert struct.unpack("<4sI32x4s", content[:44]) == (b"RIFF", 0xFFFFFFFF, b"\xff" * 4)
    assert content[44:] == encode(samples, 24_000, "pcm")


def test_whole_files_state_their_length():
    samples = chirp(48_000, 2)
    content = encode(samples, 48_000, "wav")
    assert struct.unpack_from("<I", content, 4)[0] == len(content) - 8
    with wave.open(io.BytesIO(content)) as file:
        assert (file.getnframes(), file.getnchannels()) == samples.shape
    for format in ("flac", "mp3", "opus"):
        assert soundfile.info(io.BytesIO(encode(samples, 48_000, format))).frames == len(samples)


def test_loud_samples_are_clipped_not_wrapped():
    assert to_int16(np.array([-7, -0.5, 0.5, 7], np.float32)).tolist() == [-32767, -16383, 16383, 32767]


def test_an_unknown_format_is_refused():
    with pytest.raises(JaxAudioError, match="one of wav"):
        StreamEncoder("wma", 24_000)
