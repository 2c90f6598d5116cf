"""CosyVoice3 under teacher forcing."""

import copy
from dataclasses import replace

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.config import LOOKAHEAD_TOKENS, TOKEN_FRAMES
from jaxaudio.models.cosyvoice3.lm import SpeechLM
from jaxaudio.models.cosyvoice3.model import CosyVoice3
from jaxaudio.models.cosyvoice3.sequence import Choices, Line, TokenSequence
from jaxaudio.models.cosyvoice3.solver import FlowTask
from jaxaudio.models.cosyvoice3.vocoder import Track
from jaxaudio.models.forcing import Outputs, Pairs, Stage, Study, Take
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.engine import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.scheduler import Scheduler

# The source's phase sums the pitch's rounding over all frames, and its harmonics multiply that.
_WAVEFORM_EQUAL_DB = 55.0


def _example(model: CosyVoice3, text: str, seed: int, seconds: float) -> SpeechRequest:
    request = replace(model.workload(seed, seconds), text=text)
    return replace(request, voice=None) if model.voice_names() else request


def _first_segment(model: CosyVoice3, request: SpeechRequest, forced: np.ndarray | None = None) -> TokenSequence:
    job = model.prepare(request, choices=None if forced is None else lambda _: Choices([0], forced=forced))
    if not isinstance(request.text, str) or not isinstance(line := job.script.segments[0], Line):
        raise JaxAudioError("A study needs a request with its text whole, and no source recording.")
    return job.new_sequence(0, line)


def _sample(model: CosyVoice3, request: SpeechRequest) -> Take:
    request = replace(request.seeded(), voice=model.voice(request.voice, request.voice_text))
    sequence, scheduler = _first_segment(model, request), Scheduler(model.decoder, Ladder([1]), Usage())
    while not sequence.finished and sequence.resume():
        scheduler.submit(sequence)
        while scheduler.busy:
            scheduler.step()
        sequence.left_scheduler()
    return {"request": request, "voice": request.voice.trimmed(), "tokens": np.array(sequence.tokens, np.int32)}


def _language(model: CosyVoice3, takes: list[Take]) -> list[Outputs]:
    decoder, rows = copy.copy(model.decoder), model.ladders["batch"].fit(len(takes))
    decoder.steps_per_call = 1  # the logits are read between steps
    head = next((program for program in model.programs if program.name == "logits"), None)
    head = head or model.programs.add("logits", SpeechLM.logits, model.lm)
    counts = {_first_segment(model, take["request"], take["tokens"]): len(take["tokens"]) for take in takes}
    for row, sequence in enumerate(counts):
        sequence.resume()
        sequence.slots = [row]
    capacity = decoder.capacities.fit(max(sequence.length + count for sequence, count in counts.items()))
    state, steps = decoder.prefill(list(counts), rows, capacity), []
    for step in range(max(counts.values())):
        steps.append(np.asarray(head(state.hidden)))
        state, _ = decoder.decode(state, [sequence for sequence, count in counts.items() if step < count], rows)
    logits = np.stack(steps, axis=1)
    return [{"logits": logits[row, :count]} for row, count in enumerate(counts.values())]


def _flow(model: CosyVoice3, takes: list[Take]) -> list[Outputs]:
    return [{"mel": mel} for mel in model.solver.solve([FlowTask(take["voice"], take["tokens"]) for take in takes])]


def _vocoder(model: CosyVoice3, takes: list[Take]) -> list[Outputs]:
    return [{"audio": audio} for audio in model.vocoder.catch_up([Track(take["mel"], True) for take in takes])]


def _streamed(model: CosyVoice3, take: Take) -> Pairs:
    """A stream's flow is masked by chunks, by design. So its first piece is set against the whole under that mask."""
    voice, tokens, mel = take["voice"], take["tokens"], take["mel"]
    chunk, pairs = model.config.flow.chunk_frames // TOKEN_FRAMES, {}
    end = chunk - len(voice.tokens) % chunk + LOOKAHEAD_TOKENS
    if end < len(tokens):
        whole, first = model.solver.solve([FlowTask(voice, part, chunked=True) for part in (tokens, tokens[:end])])
        pairs["flow"] = whole[: len(first)], first
    track, pieces = Track(), []
    for count in (len(mel) // 3, 2 * len(mel) // 3, len(mel)):
        track.mel, track.is_complete = mel[:count], count == len(mel)
        pieces += model.vocoder.catch_up([track])
    return pairs | {"vocoder": (take["audio"], np.concatenate(pieces))}


STUDY = Study(
    example=_example,
    sample=_sample,
    stages={
        "language": Stage(_language),
        "flow": Stage(_flow),
        "vocoder": Stage(_vocoder, follows=True, is_codec=True, equal_db=_WAVEFORM_EQUAL_DB),
    },
    streamed=_streamed,
)
