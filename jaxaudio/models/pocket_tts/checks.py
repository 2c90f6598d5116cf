"""Pocket TTS for `verify`: the packs' cases and the teacher-forced stages, on the programs that `generate` uses."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.checks import (
    Arrays,
    ForcedStage,
    Outputs,
    PackStage,
    Pairs,
    Params,
    ProbedCall,
    PublicValue,
    RealParts,
    Sample,
    Span,
    Study,
    decoded,
    decoded_positions,
    first_positions,
    prefilled,
    run_on,
)
from jaxaudio.models.pocket_tts.decoding import Rules, Utterance, latent_sampler
from jaxaudio.models.pocket_tts.model import PocketTTS
from jaxaudio.models.pocket_tts.networks import StoredHead
from jaxaudio.models.pocket_tts.noise import Noise, at_temperature
from jaxaudio.models.pocket_tts.recipe import Piece
from jaxaudio.models.pocket_tts.voices import PocketVoice, prompt_audio, read_prompt
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.batching import BatchStage
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import stacked
from jaxaudio.runtime.stages import Steps, result


def _tokenize(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    tokenizer = model.chunker.tokenizer
    encoded = [tokenizer.encode(str(text)) for text in inputs["text"]]
    return {
        "token_count": [len(ids) for ids in encoded],
        "tokens": [token for ids in encoded for token in ids],
        "decoded": [tokenizer.decode(ids) for ids in encoded],
    }


def _text(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    chunks, counts = [], []
    for text in inputs["text"]:
        try:
            own = model.chunker.chunks(str(text), params.get("max_tokens"), "upstream")
        except JaxAudioError:
            own = []
        chunks += own
        counts.append(len(own))
    return {
        "chunk_count": counts,
        "chunks": [chunk.text for chunk in chunks],
        "token_count": [len(chunk.tokens) for chunk in chunks],
        "frames_after_eos": [chunk.frames_after_eos for chunk in chunks],
        "max_frames": [chunk.max_frames for chunk in chunks],
        "tokens": [token for chunk in chunks for token in chunk.tokens],
    }


def _lm(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    decoder, forced = model.recipe.decoder, inputs["latents"]
    rules = Rules(len(forced) + 1, 0, math.inf, 1)
    utterance = Utterance(model.cloner.voice_from_rows(inputs["prompt"]), list(inputs["tokens"]), rules, np.zeros)
    state = prefilled(decoder, [utterance], 1, utterance.length + rules.max_frames)
    hidden, logits = [], []
    for latent in [None, *forced]:
        if latent is not None:
            state = state._replace(latent=latent[None])
        state, frames = decoder.speak(state, np.zeros((1, 1, forced.shape[1]), np.float32), looped=decoder.is_looped(1))
        hidden.append(np.array(state.hidden)[0])
        logits.append(np.asarray(frames.eos_logits)[0, 0])
    return {"hidden": hidden, "eos_logit": logits}


def _sampled(head: StoredHead, *arguments: Any, looped: bool) -> Any:
    return latent_sampler(head, looped)(*arguments)


def _head(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    steps, program = params.get("steps", 1), model.programs.once("head", _sampled, "lm", lambda lm: lm.head)
    counts = np.full(len(inputs["x0"]), steps, np.int32)
    return {"latents": program(inputs["hidden"], inputs["x0"], counts, looped=model.recipe.decoder.is_looped(steps))}


def _mimi_encode(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    return {"latents": model.cloner.encode(inputs["audio"])[0]}


def _mimi_decode(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    """Each of the case's calls is made of whole rungs, or of single frames where none fits."""
    codec, latents = model.recipe.codec, inputs["latents"]
    states, parts, done = codec.blank_states(size=model.batch_size), [], 0
    for end in np.cumsum(params.get("frames_per_call", [len(latents)])):
        while done < end:
            count = max((rung for rung in codec.frames if rung <= end - done), default=1)
            piece = latents[None, done : done + count]
            start, no_fade = np.array([done], np.int32), np.ones_like(codec.fade)
            states, (samples, _) = codec.program(states, np.zeros(1, np.int32), piece, start, no_fade)
            parts.append(np.asarray(samples)[0])
            done += count
    return {"audio": np.concatenate(parts)}


def _voice(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    clip = Audio(inputs["pcm"].astype(np.float32) / 32768, params.get("sample_rate", model.sample_rate))
    audio, voice = prompt_audio(read_prompt(clip), model.sample_rate), model.read_voice(clip)
    return {"audio": audio, "prompt": model.cloner.encode(audio)[1], "cache": voice.cache, "offset": voice.length}


def _voice_file(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    voice = model.read_voice(model.checkpoint.file(params["voice"]))
    return {"cache": voice.cache, "offset": voice.length}


def _given_noise(draws: np.ndarray) -> Callable[[int, float], Noise]:
    return lambda chunk, temperature: lambda frames: at_temperature(draws[chunk, :frames], temperature)


def _generate(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    settings = {name: value for name, value in params.items() if name in model.traits.settings}
    request = SpeechRequest(
        str(inputs["text"]), voice=model.checkpoint.file(params["voice"]), split="upstream", **settings
    )
    job = model.prepare(request, noise=_given_noise(inputs["noise"]))
    utterances = list(job.segments.contents)
    job.segments.contents = iter(utterances)
    (audio,) = model.engine.run([job])
    return {
        "frames": [utterance.frames for utterance in utterances],
        "eos_step": [utterance.eos_frame for utterance in utterances],
        "latents": np.concatenate([utterance.latents for utterance in utterances]),
        "eos_logit": np.concatenate([utterance.eos_logits for utterance in utterances]),
        "audio": audio.samples,
    }


PACK_STAGES: dict[str, PackStage] = {
    "tokenize": _tokenize,
    "text": _text,
    "lm": _lm,
    "head": _head,
    "mimi_encode": _mimi_encode,
    "mimi_decode": _mimi_decode,
    "voice": _voice,
    "voice_file": _voice_file,
    "generate": _generate,
}


def _example(model: PocketTTS, text: str, seed: int, seconds: float) -> SpeechRequest:
    return SpeechRequest(text, seed=seed, force_seconds=seconds)


def _sample(model: PocketTTS, request: SpeechRequest) -> Sample:
    """Of the text's first chunk."""
    request = replace(request.seeded(), voice=model.voice(request.voice))
    spoken = decoded(model.recipe.decoder, next(model.prepare(request).segments.contents))
    return {
        "request": request,
        "voice": spoken.voice,
        "tokens": spoken.tokens,
        "steps": spoken.rules.steps,
        "noise": spoken.draws,
        "forced": spoken.latents,
    }


def _language(model: PocketTTS, samples: list[Sample]) -> list[Outputs]:
    decoder, rows = model.recipe.decoder, model.ladders["batch"].fit(len(samples))
    counts = [len(sample["forced"]) for sample in samples]
    utterances = [
        Utterance(sample["voice"], sample["tokens"], Rules(count, 0, math.inf, sample["steps"]), np.zeros)
        for sample, count in zip(samples, counts, strict=True)
    ]
    length = max(utterance.length + utterance.steps_left for utterance in utterances)
    noise, forced = (stacked((sample[key] for sample in samples), rows, max(counts)) for key in ("noise", "forced"))
    looped = decoder.is_looped(max(sample["steps"] for sample in samples))
    state, steps = prefilled(decoder, utterances, rows, length), []
    for frame in range(max(counts)):
        state, made = decoder.speak(state, noise[None, :, frame], looped=looped)
        steps.append((np.asarray(made.latents), np.asarray(made.eos_logits)))
        state = state._replace(latent=forced[:, frame].copy())
    latents, eos_logits = (np.concatenate(column, axis=1) for column in zip(*steps, strict=True))
    return [{"latents": latents[row, :count], "eos_logit": eos_logits[row, :count]} for row, count in enumerate(counts)]


def _codec(model: PocketTTS, samples: list[Sample]) -> list[Outputs]:
    codec = model.recipe.codec
    stage = BatchStage(codec, len(samples), Usage())

    def audio(latents: np.ndarray) -> Steps[Outputs]:
        room = codec.room_for(len(latents))
        with stage.lane() as lane:
            for start, count, _ in codec.frames.pieces(len(latents)):
                yield from result(stage.submit(Piece(latents[start : start + count], start, room, slice(0, 0)), lane))
        return {"audio": room}

    return run_on(stage, (audio(sample["latents"]) for sample in samples))


def _streamed(model: PocketTTS, sample: Sample) -> Pairs:
    """A stream decodes with the same programs, so it samples the same latents; the codec takes them in other pieces."""
    request = sample["request"]
    (whole,) = model.engine.run([model.prepare(request)])
    return {"codec": (whole.samples, np.concatenate(list(model.engine.stream(model.prepare(request, stream=True)))))}


def _ramp(model: PocketTTS, scale: float) -> np.ndarray:
    """The source's latent [1, latent]."""
    return ((np.arange(model.config.mimi.quantizer.dimension, dtype=np.float32) % 23 - 11) * scale)[None]


def _logit_of_ramp(model: PocketTTS, request: SpeechRequest) -> np.ndarray:
    """With no voice, and the ramp in place of the opening latent."""
    decoder, latent = model.recipe.decoder, _ramp(model, 0.05)
    voice: Any = model.voice()
    utterance = Utterance(PocketVoice(voice.cache[:, :, :0]), [10, 20, 30], Rules(1, 0, math.inf, 1), np.zeros)
    state = prefilled(decoder, [utterance], 1, utterance.length + 1)._replace(latent=latent)
    _, frames = decoder.speak(state, np.zeros_like(latent)[None], looped=decoder.is_looped(1))
    return np.asarray(frames.eos_logits)[0]


def _audio_of_ramp(model: PocketTTS, request: SpeechRequest) -> np.ndarray:
    """Every eighth sample after the fade-in, which the source leaves out."""
    return _codec(model, [{"latents": _ramp(model, 0.03)}])[0]["audio"][120::8]


_of_january = partial(
    PublicValue,
    source="CWBudde/go-pocket-tts, internal/native/testdata/python_parity/english_2026-01.json at 39b663104bd0",
    fits=lambda model, request: model.checkpoint.variant == "english_2026-01",
)
_PUBLIC_VALUES = (
    _of_january(
        what="text ids",
        stage="text",
        measure=lambda model, request: model.chunker.tokenizer.encode("Hello world."),
        expected=(2994, 578, 263),
    ),
    _of_january(
        what="end-of-speech logit", stage="language", measure=_logit_of_ramp, expected=(-6.92413712,), tolerance=1e-3
    ),
    _of_january(
        what="samples",
        stage="codec",
        measure=_audio_of_ramp,
        expected=(-0.0151513517, -0.0148401447, -0.0104310773, -0.0054864902),
        tolerance=1e-4,
    ),
)


def _real_frames(call: ProbedCall) -> list[list[Span]]:
    per_frame = call.positions // call.arguments[2].shape[1]
    return first_positions([len(piece.latents) * per_frame for piece in call.items])


STUDY = Study(
    example=_example,
    sample=_sample,
    stages={"language": ForcedStage(_language), "codec": ForcedStage(_codec, follows=True, is_codec=True)},
    streamed=_streamed,
    public_values=_PUBLIC_VALUES,
    real_parts={
        "prefill": RealParts(lambda call: first_positions(call.arguments[2])),
        "decode": decoded_positions("length"),
        "codec": RealParts(_real_frames),
    },
)
