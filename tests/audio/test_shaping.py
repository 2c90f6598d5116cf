import io
import re
import tracemalloc
import warnings

import av
import numpy as np
import pyloudnorm
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import Audio, JaxAudioError, JaxAudioWarning
from jaxaudio.audio import loudness
from jaxaudio.audio.encoders import FORMATS, G711, rates_of
from jaxaudio.audio.resampling import resampled
from jaxaudio.audio.shaping import ShapedStream, Shaping
from jaxaudio.audio.sound import Timing
from tests.audio.meters import lufs, read, true_peak
from tests.support import SENTENCES, assert_equal_to_80_db

pytestmark = pytest.mark.filterwarnings("error")


def tones(rate, seconds=1.0, pitches=(440,)):
    """One channel for each pitch."""
    waves = 0.5 * np.sin(2 * np.pi * np.outer(np.arange(round(rate * seconds)) / rate, pitches))
    return (waves[:, 0] if len(pitches) == 1 else waves).astype(np.float32)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 10


@pytest.fixture(scope="module")
def speech(starter):
    return starter.generate(SENTENCES[0], seed=1)


@pytest.fixture(scope="module")
def stereo(speech):
    """Its sides differ in level and in time."""
    samples = speech.resample(48_000).samples
    return Audio(np.stack([samples, 0.4 * samples[::-1]], axis=1), 48_000)


@pytest.mark.parametrize(("rate", "new_rate"), [(24_000, 8000), (24_000, 16_000), (24_000, 44_100), (48_000, 44_100)])
@pytest.mark.parametrize("pitches", [(440,), (300, 3300)])
def test_resampling_gives_the_same_tones_with_no_delay(rate, new_rate, pitches):
    result, expected = Audio(tones(rate, 1, pitches), rate).resample(new_rate), tones(new_rate, 1, pitches)
    assert (result.sample_rate, result.samples.shape, result.samples.dtype) == (new_rate, expected.shape, np.float32)
    assert_equal_to_80_db(expected[300:-300], result.samples[300:-300])


def test_what_the_new_rate_cannot_hold_does_not_fold_back():
    assert np.abs(Audio(tones(24_000, 1, [4050]), 24_000).resample(8000).samples[300:-300]).max() < 1e-4


@given(
    length=st.integers(0, 6000),
    cuts=st.lists(st.integers(0, 6000), max_size=8).map(sorted),
    new_rate=st.sampled_from([8000, 16_000, 22_050, 48_000]),
    shape=st.sampled_from([(), (2,)]),
)
def test_a_resampled_stream_equals_the_whole(length, cuts, new_rate, shape):
    samples = noise(length, *shape)
    whole = Audio(samples, 24_000).resample(new_rate).samples
    streamed = np.concatenate([*resampled(np.split(samples, cuts), 24_000, new_rate, samples.ndim)])
    assert len(streamed) == len(whole) == round(length / (24_000 / new_rate))
    if len(whole):
        assert_equal_to_80_db(whole, streamed)


@pytest.mark.parametrize("shaping", [Shaping("pcm", 8000), Shaping("pcm", 16_000), Shaping("ulaw")])
@given(cuts=st.lists(st.integers(0, 12_000), max_size=8).map(sorted))
def test_a_shaped_stream_has_the_whole_files_bytes(speech, shaping, cuts):
    samples, stream = speech.samples[:12_000], ShapedStream(shaping, 24_000)
    assert b"".join([*map(stream.write, np.split(samples, cuts)), stream.close()]) == shaping.encode(samples, 24_000)


def test_a_resampled_stream_holds_back_under_ten_milliseconds():
    assert len(ShapedStream(Shaping("ulaw"), 24_000).write(noise(1920))) > 640 - 80


@pytest.mark.parametrize("target", [-45, -23, -16, -12])
@pytest.mark.parametrize(("source", "rate"), [("speech", None), ("speech", 8000), ("stereo", None), ("stereo", 44_100)])
def test_an_outside_meter_reads_the_loudness_asked_for(request, source, rate, target):
    samples, rate = read(request.getfixturevalue(source).encode(sample_rate=rate, loudness=target))
    assert lufs(samples, rate) == pytest.approx(target, abs=0.2)
    assert pyloudnorm.Meter(rate).integrated_loudness(samples) == pytest.approx(target, abs=0.5)
    assert np.abs(samples).max() < 0.892 and true_peak(samples) < 1


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", *G711])
@pytest.mark.parametrize("source", ["speech", "stereo"])
def test_loudness_survives_a_lossy_format(request, source, format):
    samples, rate = read(request.getfixturevalue(source).encode(format, loudness=-14), format)
    assert lufs(samples, rate) == pytest.approx(-14, abs=0.3)
    assert np.abs(samples).max() < 1


def test_pauses_and_faint_parts_do_not_count(speech):
    samples = np.concatenate([speech.samples, np.zeros(96_000, np.float32), np.tile(speech.samples, 2) / 30])
    assert lufs(Audio(samples, 24_000).with_loudness(-20).samples, 24_000) == pytest.approx(-20, abs=0.2)


def test_audio_with_room_for_its_peaks_is_only_scaled(speech):
    result = speech.with_loudness(-30).samples
    assert_equal_to_80_db(speech.samples * (result.max() / speech.samples.max()), result)


def test_peaks_between_samples_are_limited():
    samples = np.sin(np.pi / 2 * np.arange(8000) + np.pi / 4) * np.hanning(8000) ** 40  # no sample is on a crest
    assert true_peak(Audio(samples, 8000).with_loudness(-9).samples) < 0.9


def test_blocks_and_pieces_leave_no_seam(stereo, monkeypatch):
    whole = stereo.with_loudness(-10).samples
    monkeypatch.setattr(loudness, "_BLOCK_HOPS", 1)
    monkeypatch.setattr(loudness, "_IN_MEMORY_BYTES", 1000)
    pieces = Shaping(loudness=-10).shape(np.array_split(stereo.samples, 37), 48_000, 2)
    assert_equal_to_80_db(whole, np.concatenate([*pieces]))


def test_a_loudness_out_of_reach_is_reported_with_the_figure_reached(speech):
    with pytest.warns(JaxAudioWarning, match="not 0,") as caught:
        samples = speech.with_loudness(0).samples
    reached = float(re.search(r"reached (\S+) LUFS", str(caught[0].message))[1])
    assert lufs(samples, 24_000) == pytest.approx(reached, abs=0.2) and np.abs(samples).max() < 0.892


@pytest.mark.parametrize("shape", [(0,), (0, 2), (1,), (2400,), (48_000,), (48_000, 2), (2400, 1)])
def test_silence_stays_silent(shape):
    with pytest.warns(JaxAudioWarning, match="silent"):
        samples = Audio(np.zeros(shape, np.float32), 24_000).with_loudness(-16).samples
    assert samples.shape == shape and not samples.any()


@pytest.mark.parametrize("seconds", [0.05, 0.399, 0.4, 0.45])
def test_a_short_clip_gets_the_gain_of_a_long_one(seconds):
    short, long = (Audio(tones(24_000, length), 24_000).with_loudness(-20).samples for length in (seconds, 2))
    assert short.max() == pytest.approx(long.max(), rel=0.01)


def test_memory_does_not_grow_with_a_files_length(tmp_path, monkeypatch):
    monkeypatch.setattr(loudness, "_IN_MEMORY_BYTES", 1000)
    second = noise(16_000)

    def peak_bytes(seconds):
        tracemalloc.start()
        with (tmp_path / "long.wav").open("wb") as file:
            Shaping("wav", 8000, -30).encode_into(file, (second for _ in range(seconds)), 16_000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert soundfile.info(tmp_path / "long.wav").duration == seconds
        return peak

    Audio(second, 16_000).encode(sample_rate=8000, loudness=-30)  # its imports are not counted
    assert peak_bytes(600) < 1.2 * peak_bytes(60)


@pytest.mark.parametrize("format", G711)
@pytest.mark.parametrize("rate", [None, 16_000])
def test_libsndfile_decodes_g711_to_within_its_steps(stereo, format, rate):
    content = stereo.encode(format, sample_rate=rate)
    expected = stereo.resample(rate or 8000).samples.mean(axis=1)
    assert len(content) == len(expected)
    assert np.all(np.abs(read(content, format)[0] - expected) <= np.abs(expected) / 25 + 12 / 32768)


@pytest.mark.parametrize(
    ("format", "rate"), [(format, rate) for format in ("mp3", "aac", "flac") for rate in (8000, 11_025, 44_100)]
)
def test_a_file_has_the_rate_asked_for(format, rate):
    with av.open(io.BytesIO(Audio(tones(24_000), 24_000).encode(format, sample_rate=rate))) as media:
        assert next(media.decode(audio=0)).sample_rate == rate


@pytest.mark.parametrize("rate", rates_of("opus"))
def test_opus_records_the_rate_asked_for(rate):
    assert soundfile.info(io.BytesIO(Audio(tones(24_000), 24_000).encode("opus", sample_rate=rate))).samplerate == rate


def test_a_rate_that_was_not_asked_for_is_replaced_with_a_warning():
    with pytest.warns(JaxAudioWarning, match="opus cannot hold 44100 Hz.*48000"):
        Audio(tones(44_100), 44_100).encode("opus")


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"format": "opus", "sample_rate": 44_100}, "opus cannot hold 44100 Hz. Choose one of 8000, 12000"),
        ({"format": "mp3", "sample_rate": 96_000}, "mp3 cannot hold"),
        ({"format": "aac", "sample_rate": 20_000}, "aac cannot hold"),
        *(({"sample_rate": value}, "whole number from 8000") for value in (0, 16, 44.1, "8000", True, 10**9)),
        *(({"loudness": value}, "LUFS must be a number from -60 to 0") for value in (16, -99, np.nan, "-16", False)),
    ],
)
def test_bad_values_are_refused_and_write_nothing(tmp_path, settings, says):
    with pytest.raises(JaxAudioError, match=says):
        Audio(noise(100), 24_000).save(tmp_path / "a.wav", **settings)
    assert not list(tmp_path.iterdir())


def test_a_stream_refuses_loudness():
    with pytest.raises(JaxAudioError, match="whole audio"):
        ShapedStream(Shaping(loudness=-16), 24_000)


@pytest.mark.parametrize("format", FORMATS)
def test_no_audio_at_all_can_be_written(format):
    with warnings.catch_warnings(action="ignore"):
        assert len(Audio(noise(0), 24_000).encode(format, sample_rate=16_000, loudness=-16)) < 9000


def test_shaping_keeps_the_facts_and_leaves_the_original_alone():
    audio = Audio(noise(12_000), 24_000, True, 7, True, (Timing("Go.", 0, 0.5),))
    result = audio.resample(16_000).with_loudness(-30)
    assert (result.seconds, result.truncated, result.seed, result.is_noise) == (0.5, True, 7, True)
    assert result.segments == audio.segments and np.array_equal(audio.samples, noise(12_000))
    assert result.encode() == audio.encode(sample_rate=16_000, loudness=-30)
