"""What Whisper hears in audio. Needs the `peers` extra."""

from jaxaudio.study.listening import hear

RECOGNISER = "openai/whisper-base"


def word_error_rate(sentences, audios):
    return hear(sentences, audios, RECOGNISER, language="en").error_rate
