"""What Whisper hears in audio. Needs the `peers` extra."""

import numpy as np

from jaxaudio import Audio
from jaxaudio.study.listening import hear

RECOGNISER = "openai/whisper-base"


def word_error_rate(sentences, audios):
    return hear(sentences, audios, RECOGNISER, language="en").error_rate


def joined_word_error_rate(sentences, audios):
    """Heard six at a time, since Whisper takes as long over one sentence as over 30 s.

    No sentence may follow itself: Whisper would write it once.
    """
    audios, starts = list(audios), range(0, len(sentences), 6)
    rate = audios[0].sample_rate
    padded = [np.pad(audio.samples, (0, rate // 2)) for audio in audios]
    passages = [Audio(np.concatenate(padded[start : start + 6]), rate) for start in starts]
    return word_error_rate([" ".join(sentences[start : start + 6]) for start in starts], passages)
