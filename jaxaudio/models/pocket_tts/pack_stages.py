"""The stages of Pocket TTS's reference packs, run through the programs that `generate` uses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxaudio.audio.clips import read_clip
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Arrays, PackStage
from jaxaudio.models.pocket_tts.cloning import MAX_SECONDS, prompt_audio
from jaxaudio.models.pocket_tts.decoder import Rules, Utterance
from jaxaudio.models.pocket_tts.head import SamplerHead
from jaxaudio.models.pocket_tts.model import PocketTTS
from jaxaudio.models.pocket_tts.noise import Noise
from jaxaudio.models.speech_request import SpeechRequest

Params = dict[str, Any]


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
    decoder, forced = model.decoder, inputs["latents"]
    rules = Rules(len(forced) + 1, 0, math.inf, 1)
    utterance = Utterance(model.cloner.voice_from_rows(inputs["prompt"]), list(inputs["tokens"]), rules, np.zeros)
    state = decoder.prefill([utterance], 1, decoder.capacities.fit(utterance.length + rules.max_frames))
    hidden, logits = [], []
    for latent in [None, *forced]:
        if latent is not None:
            state = state._replace(latent=latent[None])
        state, frames = decoder.speak(state, np.zeros((1, 1, forced.shape[1]), np.float32), looped=decoder.is_looped(1))
        hidden.append(np.array(state.hidden)[0])
        logits.append(np.asarray(frames.eos_logits)[0, 0])
    return {"hidden": hidden, "eos_logit": logits}


def _head(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    steps = params.get("steps", 1)

    def sample(head: SamplerHead, hidden: Any, noise: Any, counts: Any) -> Any:
        if head.takes_steps and steps > 1:
            return head.many_steps(hidden, noise, counts)
        return head.one_step(hidden, noise, head.embed_time(0, counts))

    program = model.programs.add("head", sample, model.language.head)
    return {"latents": program(inputs["hidden"], inputs["x0"], np.full(len(inputs["x0"]), steps, np.int32))}


def _mimi_encode(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    return {"latents": model.cloner.encode(inputs["audio"])[0]}


def _mimi_decode(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    """Each of the case's calls is made of whole rungs, or of single frames where none fits."""
    codec, latents = model.codec, inputs["latents"]
    pool, parts, done = codec.blank_pool(model.batch_size), [], 0
    for end in np.cumsum(params.get("frames_per_call", [len(latents)])):
        while done < end:
            count = max((rung for rung in codec.frames if rung <= end - done), default=1)
            pool, samples, _ = codec.decode(pool, [0], [latents[done : done + count]], [done], count)
            parts.append(np.asarray(samples)[0])
            done += count
    return {"audio": np.concatenate(parts)}


def _voice(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    clip = Audio(inputs["pcm"].astype(np.float32) / 32768, params.get("sample_rate", model.sample_rate))
    audio = prompt_audio(read_clip(clip, MAX_SECONDS), model.sample_rate)
    _, rows = model.cloner.encode(audio)
    voice = model.cloner.voice_from_rows(rows)
    return {"audio": audio, "prompt": rows, "cache": voice.cache, "offset": voice.length}


def _voice_file(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    voice = model.read_voice(model.checkpoint.file(params["voice"]))
    return {"cache": voice.cache, "offset": voice.length}


def _given_noise(draws: np.ndarray) -> Callable[[int, float], Noise]:
    return lambda chunk, temperature: lambda frames: draws[chunk, :frames] * np.float32(math.sqrt(temperature))


def _generate(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    settings = {name: value for name, value in params.items() if name in model.settings}
    request = SpeechRequest(
        str(inputs["text"]), voice=model.checkpoint.file(params["voice"]), split="upstream", **settings
    )
    job = model.prepare(request, noise=_given_noise(inputs["noise"]))
    utterances = list(job.utterances)
    job.utterances = iter(utterances)
    (audio,) = model.engine.run([job])
    return {
        "frames": [utterance.frames for utterance in utterances],
        "eos_step": [utterance.eos_frame for utterance in utterances],
        "latents": np.concatenate([utterance.latents[: utterance.frames] for utterance in utterances]),
        "eos_logit": np.concatenate([utterance.eos_logits[: utterance.frames] for utterance in utterances]),
        "audio": audio.samples,
    }


STAGES: dict[str, PackStage] = {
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
