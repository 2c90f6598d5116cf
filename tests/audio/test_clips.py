import numpy as np
import pytest
import soundfile

from jaxaudio import Audio, JaxAudioError
from jaxaudio.audio.clips import read_clip
from jaxaudio.audio.tempo import Tempo

RATE = 44100
TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(3 * RATE) / RATE)).astype(np.float32)


def _pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize(
    ("subtype", "bits"), [("PCM_U8", 8), ("PCM_16", 16), ("PCM_24", 24), ("PCM_32", 24), ("FLOAT", 24)]
)
def test_sample_formats_and_channels_give_the_same_samples(tmp_path, container, subtype, bits):
    soundfile.write(tmp_path / "v.wav", np.stack([1.5 * TONE, 0.5 * TONE], axis=1), RATE, subtype, format=container)
    clip = read_clip(tmp_path / "v.wav", 30)
    assert (clip.sample_rate, clip.truncated) == (RATE, False)
    np.testing.assert_allclose(clip.samples, TONE, atol=2.0 ** (2 - bits))


def _write_m4a(path):
    import av

    with av.open(path, "w", format="ipod") as media:
        stream = media.add_stream("aac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONE[None], format="fltp", layout="mono")
        frame.sample_rate = RATE
        media.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("container", ["MP3", "FLAC", "OGG", "M4A"])
def test_a_container_is_told_by_content(tmp_path, container):
    path = tmp_path / "v.wav"
    _write_m4a(path) if container == "M4A" else soundfile.write(path, TONE, RATE, format=container)
    for source in (path, path.read_bytes()):
        clip = read_clip(source, 30)
        assert clip.seconds == pytest.approx(3, abs=0.06)
        assert _pitch(clip.samples, clip.sample_rate) == pytest.approx(440, abs=1)


@pytest.mark.parametrize(
    "content",
    [b"", np.random.default_rng(0).bytes(5000), Audio(TONE, RATE).encode()[:30], Audio(TONE[:0], RATE).encode()],
    ids=["empty", "random", "header cut short", "no samples"],
)
def test_a_broken_clip_is_a_clear_error(content):
    with pytest.raises(JaxAudioError, match="audio"):
        read_clip(content, 30)


def test_tags_in_another_encoding_do_no_harm():
    plain = Audio(TONE, RATE).encode()
    tagged = plain[:36] + b"LIST\x12\0\0\0INFOINAM\x06\0\0\0caf\xe9s\0" + plain[36:]
    assert np.array_equal(read_clip(tagged, 30).samples, read_clip(plain, 30).samples)


def test_a_playlist_cannot_name_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Audio(TONE, RATE).save("private.wav")
    with pytest.raises(JaxAudioError, match="not audio"):
        read_clip(b"ffconcat version 1.0\nfile private.wav\n", 30)


@pytest.mark.parametrize("speed", [0.25, 0.7, 1.5, 4])
def test_tempo_keeps_the_pitch_and_the_end(speed):
    tempo = Tempo(speed, RATE)
    samples = np.concatenate([*map(tempo.write, np.array_split(TONE, 9)), tempo.close()])
    assert len(samples) == round(len(TONE) / speed)
    assert _pitch(samples, RATE) == pytest.approx(440, abs=3)
    assert np.abs(samples[-len(samples) // 20 :]).max() > 0.3
