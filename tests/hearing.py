"""What Whisper hears in audio. Needs the `peers` extra."""

import functools
import re

from scipy.signal import resample_poly

_RECOGNISER = "openai/whisper-base"


@functools.cache
def _whisper():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    return WhisperProcessor.from_pretrained(_RECOGNISER), WhisperForConditionalGeneration.from_pretrained(_RECOGNISER)


def transcribe(audios):
    processor, whisper = _whisper()
    clips = [resample_poly(audio.samples, 16000, audio.sample_rate) for audio in audios]
    features = processor(clips, sampling_rate=16000, return_tensors="pt").input_features
    heard = []
    for batch in features.split(10):
        ids = whisper.generate(batch, language="en", task="transcribe", max_new_tokens=120)
        heard += processor.batch_decode(ids, skip_special_tokens=True)
    return heard


def words(text):
    return re.findall(r"[a-z0-9']+", text.lower())


def _edits(said, heard):
    costs = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, costs = costs, [count]
        for index, other in enumerate(heard):
            costs.append(min(above[index] + (word != other), above[index + 1] + 1, costs[-1] + 1))
    return costs[-1]


def word_error_rate(sentences, audios):
    """Only case and punctuation are forgiven."""
    said = [words(sentence) for sentence in sentences]
    heard = [words(text) for text in transcribe(audios)]
    return sum(_edits(*pair) for pair in zip(said, heard, strict=True)) / sum(map(len, said))
