"""What Whisper hears in audio. Needs the `peers` extra."""

import numpy as np

from jaxaudio import Audio
from jaxaudio.asr import error_rate, whisper

RECOGNISER = "openai/whisper-base"


def word_error_rate(sentences, audios):
    return error_rate(sentences, list(map(whisper(RECOGNISER, "en"), audios)))


def in_passages(sentences, audios):
    """Texts and audio of six sentences each, since Whisper takes as long over one sentence as over 30 s.

    No sentence may follow itself: Whisper would write it once.
    """
    audios, starts = list(audios), range(0, len(sentences), 6)
    rate = audios[0].sample_rate
    padded = [np.pad(audio.samples, (0, rate // 2)) for audio in audios]
    passages = [Audio(np.concatenate(padded[start : start + 6]), rate) for start in starts]
    return [" ".join(sentences[start : start + 6]) for start in starts], passages


def joined_word_error_rate(sentences, audios):
    return word_error_rate(*in_passages(sentences, audios))
