"""Pocket TTS under teacher forcing."""

import math
from dataclasses import replace

import numpy as np

from jaxaudio.models.forcing import Outputs, Pairs, Stage, Study, Take
from jaxaudio.models.pocket_tts.decoder import Rules, Utterance
from jaxaudio.models.pocket_tts.model import PocketTTS
from jaxaudio.models.pocket_tts.study_official import official_take
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.engine import Usage
from jaxaudio.runtime.ladder import Ladder, stacked
from jaxaudio.runtime.scheduler import Scheduler


def _example(model: PocketTTS, text: str, seed: int, seconds: float) -> SpeechRequest:
    return SpeechRequest(text, seed=seed, force_seconds=seconds)


def _sample(model: PocketTTS, request: SpeechRequest) -> Take:
    """Of the text's first chunk."""
    request = replace(request.seeded(), voice=model.voice(request.voice))
    spoken, unspoken = (next(model.prepare(request).utterances) for _ in range(2))
    scheduler = Scheduler(model.decoder, Ladder([1]), Usage())
    scheduler.submit(spoken)
    while scheduler.busy:
        scheduler.step()
    return {
        "request": request,
        "voice": spoken.voice,
        "tokens": spoken.tokens,
        "steps": spoken.rules.steps,
        "noise": unspoken.noise(spoken.frames).astype(np.float32),
        "forced": spoken.latents[: spoken.frames],
    }


def _language(model: PocketTTS, takes: list[Take]) -> list[Outputs]:
    decoder, rows = model.decoder, model.ladders["batch"].fit(len(takes))
    counts = [len(take["forced"]) for take in takes]
    utterances = [
        Utterance(take["voice"], take["tokens"], Rules(count, 0, math.inf, take["steps"]), np.zeros)
        for take, count in zip(takes, counts, strict=True)
    ]
    capacity = decoder.capacities.fit(max(utterance.length + utterance.steps_left for utterance in utterances))
    noise, forced = (stacked((take[key] for take in takes), rows, max(counts)) for key in ("noise", "forced"))
    looped = decoder.is_looped(max(take["steps"] for take in takes))
    state, steps = decoder.prefill(utterances, rows, capacity), []
    for frame in range(max(counts)):
        state, made = decoder.speak(state, noise[None, :, frame], looped=looped)
        steps.append((np.asarray(made.latents), np.asarray(made.eos_logits)))
        state = state._replace(latent=forced[:, frame].copy())
    latents, eos_logits = (np.concatenate(column, axis=1) for column in zip(*steps, strict=True))
    return [{"latents": latents[row, :count], "eos_logit": eos_logits[row, :count]} for row, count in enumerate(counts)]


def _codec(model: PocketTTS, takes: list[Take]) -> list[Outputs]:
    codec, slots = model.codec, list(range(len(takes)))
    latents = [take["latents"] * model.latent_std + model.latent_mean for take in takes]
    pool, parts = codec.blank_pool(len(takes)), []
    for start, count, rung in codec.frames.pieces(max(map(len, latents))):
        pieces = [row[start : start + count] for row in latents]
        pool, samples, _ = codec.decode(pool, slots, pieces, [start] * len(takes), rung)
        parts.append(np.asarray(samples))
    audio, frame = np.concatenate(parts, axis=1), model.config.mimi.frame_samples
    return [{"audio": audio[slot, : len(latents[slot]) * frame]} for slot in slots]


def _streamed(model: PocketTTS, take: Take) -> Pairs:
    """A stream decodes with the same programs, so it samples the same latents; the codec takes them in other pieces."""
    request = take["request"]
    (whole,) = model.engine.run([model.prepare(request)])
    return {"codec": (whole.samples, np.concatenate(list(model.engine.stream(model.prepare(request, stream=True)))))}


def _official(model: PocketTTS, text: str, seed: int) -> Pairs:
    take, pairs = official_take(model, text, seed)
    ours = _language(model, [take])[0] | _codec(model, [take])[0]
    faded = model.sample_rate // 200  # the official package has faded these in, which our engine does after the codec
    return pairs | {
        "latents": (take["latents"], ours["latents"]),
        "eos_logit": (take["eos_logit"], ours["eos_logit"]),
        "audio": (take["audio"][faded:], ours["audio"][faded:]),
    }


STUDY = Study(
    example=_example,
    sample=_sample,
    stages={"language": Stage(_language), "codec": Stage(_codec, follows=True, is_codec=True)},
    streamed=_streamed,
    peers={"official": _official},
)
