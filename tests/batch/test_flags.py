"""Flags and word error, on hand-made audio and text."""

import numpy as np
import pytest

from jaxaudio.asr import word_errors
from jaxaudio.audio.sound import Audio, Timing
from jaxaudio.batch.quality import Passages, song_flags, speech_flags
from jaxaudio.models.registry import open_model
from jaxaudio.models.script import Script
from jaxaudio.text.lexicon import Lexicon

RATE = 8000
TEXT = "Could you please close the window before you leave?"
CHINESE = "今天天气很好，我们一起去公园散步吧。"


def tone(seconds, level=0.3):
    return (level * np.sin(np.arange(round(seconds * RATE)) * 0.2)).astype(np.float32)


def flags(*passages, pause=0, truncated=False, **how):
    """Each passage is a text and its samples."""
    parts, timings, start = [], [], 0
    for text, samples in passages:
        parts += [samples, np.zeros(pause * RATE, np.float32)]
        timings.append(Timing(text, start, start + len(samples) / RATE))
        start = timings[-1].end + pause
    audio = Audio(np.concatenate(parts), RATE, truncated, segments=tuple(timings))
    return speech_flags(audio, Passages(tuple(text for text, _ in passages), bool(pause)), **how)


@pytest.mark.parametrize(
    ("text", "samples", "how", "expected"),
    [
        (TEXT, tone(3), {}, ()),
        (TEXT, tone(3), {"truncated": True}, ("cut_short",)),
        (TEXT, tone(3, 0.002), {}, ("silent",)),
        (TEXT, tone(3, 0) + 0.2, {}, ("silent",)),
        (TEXT, np.concatenate([tone(0.05), tone(3, 0)]), {}, ("silent",)),
        (TEXT, tone(3, 0.02), {}, ()),
        (TEXT, tone(0), {}, ("silent", "too_short")),
        (TEXT, tone(3, 1.5), {}, ("clipped",)),
        (TEXT, tone(3, 1.5).clip(-1, 0.5), {}, ("clipped",)),
        (TEXT, np.concatenate([np.ones(3, np.float32), tone(3)]), {}, ()),
        (TEXT, tone(0.8), {}, ("too_short",)),
        (TEXT, tone(10), {}, ("too_long",)),
        (TEXT, tone(0.8), {"speed": 4}, ()),
        (TEXT, tone(10), {"speed": 0.25}, ()),
        (TEXT, tone(3), {"speed": 4}, ("too_long",)),
        (TEXT, tone(0.8), {"is_forced": True}, ()),
        (TEXT, tone(10), {"is_forced": True}, ()),
        (TEXT, tone(3), {"pause": 90}, ()),
        ("Hi.", tone(1.2), {}, ()),
        (CHINESE, tone(5.5), {}, ()),
        (CHINESE, tone(1), {}, ("too_short",)),
        ("Am 24.12.1987", tone(5), {}, ()),
    ],
)
def test_flags(text, samples, how, expected):
    assert flags((text, samples), **how) == expected


def test_one_bad_sentence_is_found_among_good_ones():
    good = [(TEXT, tone(3))] * 10
    assert flags(*good, (TEXT, tone(3, 0)), *good, pause=1) == ("silent",)
    assert flags(*good, (TEXT, tone(0.5)), *good) == ("too_short",)


def test_audio_without_timings_is_silent_unless_only_a_pause_was_asked_for():
    assert speech_flags(Audio(tone(1, 0), RATE), Passages()) == ("silent",)
    assert speech_flags(Audio(tone(1, 0), RATE), Passages(has_pauses=True)) == ()


def test_songs():
    def stereo(samples):
        return Audio(np.stack([samples, samples * 0], axis=1), RATE)

    assert song_flags(stereo(tone(2)), False) == song_flags(None, False) == ()
    assert song_flags(stereo(tone(2, 0)), True) == ("cut_short", "silent")
    assert song_flags(stereo(tone(2, 2)), False) == ("clipped",)


def test_passages_are_the_spoken_chunks_without_a_models_tags():
    script = Script()
    script.add(["Be kind.<|endofprompt|>It is[breath]", "three."], "It is 3.")
    script.add(["Go."])
    model = open_model("synthetic:cosyvoice3")
    assert [text.split() for text in Passages.of(script, model.unspoken).texts] == [["It", "is", "three."], ["Go."]]


@pytest.mark.parametrize(
    ("one", "other", "language"),
    [
        ("It costs four dollars and fifty cents.", "It costs $4.50.", "en"),
        ("It costs four dollars fifty.", "It costs $4.50.", "en"),
        ("I have **three** [cats](http://example.org/a).", "I have 3 cats.", "en"),
        ("Up fifty per cent on the twenty-first.", "Up 50% on the 21st.", "en"),
        ("A hundred and five men came.", "105 men came.", "en"),
        ("Mister Smith ate ice cream at 3:05 p.m.", "Mr. Smith ate icecream at three oh five PM.", "en"),
        ("The dog's bowl.", "The dogs' bowl.", "en"),
        ("Es sind dreiundzwanzig Kinder.", "Es sind 23 Kinder.", "de"),
        ("我有三个苹果。", "我有3个苹果", "zh"),
    ],
)
def test_two_ways_to_write_one_utterance_are_no_error(one, other, language):
    assert word_errors(one, other, language)[0] == word_errors(other, one, language)[0] == 0


@pytest.mark.parametrize("said", ["nineteen oh five", "one thousand nine hundred and five", "one nine zero five"])
def test_a_figure_that_was_heard_may_stand_for_any_of_its_readings(said):
    assert word_errors(f"Take {said} now.", "Take 1905 now.", "en")[0] == 0
    assert word_errors(f"Take {said} now.", "Take 1906 now.", "en")[0] == 1


@pytest.mark.parametrize(
    ("text", "transcript", "expected"),
    [
        ("I have three cats.", "I have 4 cats.", (1, 4)),
        ("It costs $4.50.", "It costs $4.15.", (1, 5)),
        ("Salt and pepper.", "Salt pepper.", (1, 3)),
        ("Go on.", "Go on and on and on.", (4, 2)),
        ("Go on.", "", (2, 2)),
        ("", "Anything.", (0, 0)),
    ],
)
def test_real_errors_count(text, transcript, expected):
    assert word_errors(text, transcript, "en") == expected


def test_a_term_of_the_lexicon_may_be_heard_as_written_or_as_respelt():
    lexicon = Lexicon.of({"SQL": "sequel"})
    assert [word_errors("Learn sequel.", heard, "en", lexicon)[0] for heard in ("Learn SQL.", "Learn sequel")] == [0, 0]
    assert word_errors("Learn sequel.", "Learn SQL.", "en")[0] == 1
