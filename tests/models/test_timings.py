"""Pauses, timings and subtitles."""

import itertools

import av
import numpy as np
import pytest

import jaxaudio
from jaxaudio import Audio, SpeechRequest, Timing, save_subtitles
from jaxaudio.models.script import FrontEnd
from jaxaudio.models.speech_job import Segments, SpeechJob
from jaxaudio.runtime.engine import Engine, Recipe
from jaxaudio.runtime.ladder import Ladder
from tests.hearing import word_error_rate
from tests.support import SENTENCES, examples, run_command

RATE, WORD = 24_000, 7_001  # samples
TEXT = '<break time="0.3s"/>low low. high. <break time="500ms"/><break time="1s"/> low. high high high. <break/>'
HERTZ = {"low": 300, "high": 900}


class Tones(Recipe):
    """A tone for each word, a step at a time. A chunk ends a step after its last samples."""

    def stages(self, batches, usage):
        return ()

    def run(self, stages, job, segment):
        for word in segment.content.rstrip(".").split():
            segment.write(np.sin(np.arange(WORD, dtype=np.float32) * 2 * np.pi * HERTZ[word] / RATE))
            yield itertools.chain([False, False], itertools.repeat(True)).__next__


def tones(text, speed, stream):
    request = SpeechRequest(text, speed=speed, split="sentences")
    script = FrontEnd(request, "en").script(text, lambda sentence: [sentence.strip()])
    job = SpeechJob(request, stream, Segments(script.chunks, len(script.chunks), script), RATE, False)
    engine = Engine(Tones(), Ladder([4]))
    return joined(job.timed(engine.stream(job))) if stream else engine.run([job])[0]


def joined(pieces):
    pieces = list(pieces)
    lengths = np.cumsum([len(piece.samples) for piece in pieces]) / RATE
    assert all(timing.end <= end for piece, end in zip(pieces, lengths, strict=True) for timing in piece.segments)
    timings = tuple(timing for piece in pieces for timing in piece.segments)
    return Audio(np.concatenate([piece.samples for piece in pieces]), RATE, segments=timings)


def cut_out(audio, start, end):
    return audio.samples[round(start * audio.sample_rate) : round(end * audio.sample_rate)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("speed", [0.25, 0.7, 1, 1.3, 4])
def test_pauses_and_timings_are_exact_at_any_speed(speed, stream):
    audio = tones(TEXT, speed, stream)
    assert [timing.text for timing in audio.segments] == ["low low.", "high.", "low.", "high high high."]
    edges = [0, *(time for timing in audio.segments for time in (timing.start, timing.end)), audio.seconds]
    gaps = [cut_out(audio, *span) for span in zip(edges[::2], edges[1::2], strict=True)]
    assert list(map(len, gaps)) == [7_200, 0, 36_000, 0, 12_000] and not np.concatenate(gaps).any()
    for timing in audio.segments:
        words, samples = timing.text.rstrip(".").split(), cut_out(audio, timing.start, timing.end)
        assert abs(len(samples) - len(words) * WORD / speed) <= 1
        power, hertz = np.abs(np.fft.rfft(samples)) ** 2, np.fft.rfftfreq(len(samples), 1 / RATE)
        assert power[abs(hertz - HERTZ[words[0]]) < 100].sum() > 0.8 * power.sum()


@pytest.mark.parametrize("stream", [False, True])
def test_a_timing_is_given_when_its_chunk_ends_after_its_last_piece(stream):
    assert tones("low.", 1, stream).segments == (Timing("low.", 0, WORD / RATE),)


def test_every_way_of_speaking_gives_the_same_timings(starter):
    text, settings = 'We have 2. <break time="750ms"/> Go on.', {"seed": 1, "speed": 1.5}
    whole = starter.generate(text, **settings)
    first, second = whole.segments
    assert (first.text, second.text, first.start, second.end) == ("We have two.", "Go on.", 0, whole.seconds)
    assert len(gap := cut_out(whole, first.end, second.start)) == 18_000 and not gap.any()
    others = [joined(speak(text, **settings)) for speak in (starter.stream, starter.generate_pieces)]
    assert all(audio.segments == whole.segments for audio in [*others, *starter.generate_batch([text], **settings)])
    assert starter.generate('<break time="2s"/>', force_seconds=1).seconds == 2


@pytest.mark.parametrize("ending", ["srt", "vtt"])
def test_ffmpeg_reads_each_cue_as_text_at_its_time(tmp_path, ending):
    texts = ["a <b>1</b> &amp; {\\an8} 王", "one\n\n2\n00:00:01,000 --> 00:00:02,000\nthree", "x < y & z"]
    times = [(0, 1.2344), (59.9996, 61), (3600 * 11 + 0.5, 3600 * 11 + 2)]
    timings = [Timing(text, *span) for text, span in zip(texts, times, strict=True)]
    save_subtitles(timings, path := tmp_path / f"a.{ending}")
    with av.open(path) as file:
        packets = [packet for packet in file.demux() if packet.size]
        spans = [(packet.pts, packet.pts + packet.duration) for packet in packets]
        shown = [packet.decode()[0].ass.decode().split(",", 8)[8].replace("\u2060", "") for packet in packets]
    assert spans == [(0, 1234), (60_000, 61_000), (39_600_500, 39_602_000)]
    assert shown[0].startswith("a <b>1</b> &amp; ") and shown[0].endswith("王")
    assert shown[1:] == [" ".join(text.split()) for text in texts[1:]]
    assert path.read_text(encoding="utf-8").count("-->") == 3


def test_the_example_in_the_docs_runs(starter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jaxaudio, "load", lambda name: starter)
    for example in examples("docs/text.md", "python"):
        exec(example, {})
    assert (tmp_path / "lesson.vtt").read_text().count("-->") == 2


@pytest.mark.peers
def test_whisper_hears_each_cue_in_its_own_audio(starter, tmp_path, monkeypatch, record_property):
    import soundfile

    monkeypatch.setattr("jaxaudio.cli.common.open_model", lambda name, **options: starter)
    text = f'{" ".join(SENTENCES[:3])} <break time="1.5s"/> {" ".join(SENTENCES[3:6])}'
    files = "-o", tmp_path / "a.wav", "--subtitles", tmp_path / "a.srt"
    assert run_command("speak", text, "--seed", 1, "--speed", 1.2, "--sample-rate", 16000, *files) == 0
    audio = Audio(*soundfile.read(tmp_path / "a.wav", dtype="float32"))
    with av.open(tmp_path / "a.srt") as file:
        cues = [(bytes(cue).decode(), cue.pts, cue.pts + cue.duration) for cue in file.demux() if cue.size]
    assert [cue[0] for cue in cues] == SENTENCES[:6] and abs(cues[3][1] - cues[2][2] - 1500) <= 1
    clips = [Audio(cut_out(audio, start / 1000, end / 1000), 16000) for _, start, end in cues]
    record_property("word_error_rate", rate := word_error_rate(SENTENCES[:6], clips))
    assert rate <= 0.05
