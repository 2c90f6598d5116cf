"""What the plain networks' calls accept."""

from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.config import FRAME_SAMPLES, MEL_BINS, SPEAKER_WIDTH, TOKEN_FRAMES
from jaxaudio.nn.network_call import Arguments


def lm(network: Any, given: Arguments) -> None:
    given.ids("ids", -network.config.vocabulary, network.config.text_tokens - 1)


def step(network: Any, given: Arguments) -> None:
    given.cached_ids("ids", -network.config.vocabulary, network.config.text_tokens - 1, network.transformer)


def _frames(given: Arguments, name: str, lengths: str) -> Any:
    given.shape(name, "batch", "frames", MEL_BINS)
    given.shape(lengths, "batch")
    given.bounded(lengths, 0, given.sizes["frames"])
    return given.sizes["frames"]


def flow(network: Any, given: Arguments) -> None:
    frames = _frames(given, "x", "lengths")
    given.shape("t", "batch")
    given.shape("tokens", "batch", -(-frames // TOKEN_FRAMES))
    given.bounded("tokens", 0, network.config.speech_tokens - 1, -(-given.array("lengths") // TOKEN_FRAMES))
    given.shape("speaker", "batch", SPEAKER_WIDTH)
    given.shape("prompt_mel", "batch", "prompt", MEL_BINS)
    if given.sizes["prompt"] > frames:
        raise JaxAudioError(f"prompt_mel must have at most the {frames} frames of x, not {given.sizes['prompt']}.")


def estimator(network: Any, given: Arguments) -> None:
    _frames(given, "x", "counts")
    given.shape("mu", "batch", "frames", MEL_BINS)
    given.shape("cond", "batch", "frames", MEL_BINS)
    given.shape("spks", "batch", MEL_BINS)


def pitch(network: Any, given: Arguments) -> None:
    given.shape("mel", "batch", "frames", MEL_BINS)


def codec(network: Any, given: Arguments) -> None:
    given.shape("noise", "batch", FRAME_SAMPLES * _frames(given, "mel", "lengths"), network.config.overtones + 1)
