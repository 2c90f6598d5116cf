"""The stages of the reference packs, run through the programs that speech uses. Packs hold mels as [mel, frames]."""

import tempfile
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.audio.features import kaldi_fbank, whisper_mel
from jaxaudio.audio.sinc import resample
from jaxaudio.audio.sound import Audio
from jaxaudio.models.base import Arrays, PackStage
from jaxaudio.models.cosyvoice3.config import FRAME_SAMPLES, LOOKAHEAD_TOKENS, MAX_FRAMES, MEL_BINS, TOKEN_FRAMES
from jaxaudio.models.cosyvoice3.listener import prompt_mel
from jaxaudio.models.cosyvoice3.lm import SpeechLM, candidates, sample
from jaxaudio.models.cosyvoice3.model import CosyVoice3
from jaxaudio.models.cosyvoice3.noise import flow_noise, source_draws
from jaxaudio.models.cosyvoice3.sequence import Choices, Line, StreamedSequence, TokenSequence
from jaxaudio.models.cosyvoice3.solver import FlowTask
from jaxaudio.models.cosyvoice3.text import upstream_segments
from jaxaudio.models.cosyvoice3.tokenizer import MARKER
from jaxaudio.models.cosyvoice3.vocoder import Track
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.engine import Usage
from jaxaudio.runtime.ladder import Ladder, padded
from jaxaudio.runtime.program import Program
from jaxaudio.runtime.scheduler import Scheduler

Params = dict[str, Any]
Outputs = dict[str, Any]
_ROOM = MAX_FRAMES // TOKEN_FRAMES


def _samples(pcm: np.ndarray) -> np.ndarray:
    return (np.atleast_2d(pcm) / np.float32(32768)).mean(axis=0)


def _program(model: CosyVoice3, name: str, function: Callable, weights: Any = None) -> Program:
    """One that shows values which the decode step keeps to itself."""
    known = [program for program in model.programs if program.name == name]
    return known[0] if known else model.programs.add(name, function, weights)


def _text(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    segments = upstream_segments(params["text"], model.tokenizer, None if params["text_frontend"] else False)
    ids = [model.tokenizer.encode(segment) for segment in segments]
    return {"segments": segments, "ids": [token for row in ids for token in row], "lengths": list(map(len, ids))}


def _prompt(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    voice = model.voice(Audio(_samples(inputs["pcm"]), params["rate"])).trimmed()
    return {"tokens": voice.tokens, "mel": voice.mel.T, "embedding": voice.embedding}


def _choices(params: Params, inputs: Arrays) -> Choices:
    if params.get("sampling") == "greedy":
        return Choices([0], draws=np.full((_ROOM, 2), -1, np.float32))
    return Choices([0], inputs.get("draws"), inputs.get("forced"))


def _lm(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    decoder, forced = model.decoder, inputs["forced"]
    line = Line(deque(inputs["text_ids"].tolist()))
    sequence = TokenSequence(model.config.lm, [], inputs["prompt_tokens"].tolist(), line, _choices({}, inputs), _ROOM)
    sequence.resume()
    sequence.slots, sequence.steps_left = [0], 1
    state = decoder.prefill([sequence], 1, decoder.capacities.fit(sequence.length + len(forced)))
    logits = _program(model, "logits", SpeechLM.logits, model.lm)
    rows = [np.asarray(logits(state.hidden))]
    for _ in forced:
        state, _ = decoder.decode(state, [sequence], 1)
        rows.append(np.asarray(logits(state.hidden)))
    return {"logits": np.concatenate(rows)}


def _sampler(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    config, draws = model.config.lm, inputs["draws"].astype(np.float32)
    logits = np.tile(inputs["logits"], (len(draws), 1))
    if params["before_min_len"]:
        logits[:, config.start] = -np.inf
    history = np.tile(inputs["history"][-config.window :].astype(np.int32), (len(draws), 1))
    ids, shares = (np.asarray(out)[0] for out in _program(model, "nucleus", partial(candidates, config))(logits[:1]))
    picks = _program(model, "sampler", partial(sample, config))(logits, history, draws)
    return {"nucleus_ids": ids[shares > 0], "nucleus_probs": shares[shares > 0] / shares.sum(), "picks": picks}


def _lm_generate(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    prompts = inputs["prompt_text_ids"].tolist(), inputs["prompt_tokens"].tolist()
    kind: Any = TokenSequence
    if params["text_stream"]:
        kind = partial(StreamedSequence, marker=model.tokenizer.encode(MARKER)[0])
    sequence = kind(
        model.config.lm, *prompts, Line(deque(inputs["text_ids"].tolist())), _choices(params, inputs), _ROOM
    )
    scheduler = Scheduler(model.decoder, Ladder([1]), Usage())
    while not sequence.finished and sequence.resume():
        scheduler.submit(sequence)
        while scheduler.busy:
            scheduler.step()
        sequence.left_scheduler()
    return {"picks": sequence.picks, "pick_logp": sequence.logp, "tokens": sequence.tokens}


def _fixed_noise(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    draws, harmonics = source_draws(model.config), model.config.hift.overtones + 1
    first = draws.uniform(32, harmonics)
    draws.skip((MAX_FRAMES * FRAME_SAMPLES - 64) * harmonics)
    source = {"source_first": first, "source_last": draws.uniform(32, harmonics)}
    return {"flow_first": flow_noise()[:8].T, "flow_last": flow_noise()[-8:].T, **source}


def _flow_task(params: Params, inputs: Arrays) -> FlowTask:
    tokens, mel = inputs.get("prompt_tokens", np.zeros(0, np.int32)), inputs.get("prompt_mel", np.zeros((MEL_BINS, 0)))
    voice = CosyVoice(tokens, mel.T.astype(np.float32), inputs["embedding"])
    return FlowTask(voice, inputs["tokens"], not params["finalize"], inputs["noise"].T if "noise" in inputs else None)


def _flow_encoder(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    task = _flow_task(params, inputs)
    mu, spks = map(np.asarray, model.solver.encode([task], 1, model.solver.shape_of(task)[0]))
    return {"mu": mu[0, : task.frames].T, "spks": spks[0]}


def _estimator(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    x, mu, cond, spks, t, mask = (inputs[name] for name in ("x", "mu", "cond", "spks", "t", "mask"))
    velocity = model.estimator.step(x, mu, cond, spks, float(t[0]), mask, chunked=params["streaming"])
    return {"velocity": velocity[..., : np.count_nonzero(mask[0])]}


def _in_window(model: CosyVoice3, frames: np.ndarray) -> np.ndarray:
    return padded(frames, model.vocoder.frames.fit(len(frames)))[None]


def _hift_f0(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    mel = inputs["mel"].T
    count = len(mel) - (0 if params["finalize"] else LOOKAHEAD_TOKENS)
    return {"f0": np.asarray(model.vocoder.pitch(_in_window(model, mel)))[0, :count]}


def _hift_source(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    pitch, noise = _in_window(model, inputs["f0"]), _in_window(model, model.vocoder.noise.mix(inputs["source_noise"]))
    source, _ = model.vocoder.source(pitch, noise, np.zeros(1, np.uint32), np.zeros(1, np.int32))
    return {"source": np.asarray(source)[0, : len(inputs["source_noise"])]}


def _hift_decode(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    mel, source = inputs["mel"].T, _in_window(model, inputs["source"].reshape(-1, FRAME_SAMPLES)).reshape(1, -1)
    audio = model.vocoder.decode(_in_window(model, mel), source, np.array([len(mel)], np.int32))
    return {"audio": np.asarray(audio)[0, : len(inputs["source"])]}


def _hift(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    mel, noise = inputs["mel"].T, model.vocoder.noise.mix(inputs["source_noise"])
    track, chunks = Track(noise=lambda start, end: noise[start:end]), []
    for count in params.get("frames", [len(mel)]):
        track.mel, track.is_complete = mel[:count], count == len(mel)
        chunks += model.vocoder.catch_up([track])
    return {"audio": np.concatenate(chunks), "chunk_samples": list(map(len, chunks))}


def _tts_request(model: CosyVoice3, params: Params, inputs: Arrays) -> SpeechRequest:
    mode, prompt = params["mode"], params.get("prompt_text")
    voice = model.voice(
        Audio(_samples(inputs["prompt_pcm"]), params["prompt_rate"]), None if mode == "instruct" else prompt
    )
    if mode == "saved_speaker":
        with tempfile.TemporaryDirectory() as folder:
            voice.save(path := Path(folder, "voice.safetensors"))
            voice = model.read_voice(path)
    return SpeechRequest(
        params.get("text_pieces") or params.get("text", ""),
        voice=voice,
        instruct=prompt if mode == "instruct" else None,
        source=Audio(_samples(inputs["source_pcm"]), params["source_rate"]) if mode == "vc" else None,
        speed=params["speed"],
        split="upstream",
    )


def _tts(model: CosyVoice3, params: Params, inputs: Arrays) -> Outputs:
    job = model.prepare(_tts_request(model, params, inputs), params["stream"], lambda _: _choices(params, inputs))
    takes = job.record = []
    if job.stream:
        chunks = list(model.engine.stream(job))
    else:
        (audio,) = model.engine.run([job])
        ends = FRAME_SAMPLES * np.cumsum([take.track.heard for take in takes])
        chunks = np.split(audio.samples, ends[:-1])
    return {
        "tokens": [token for take in takes for token in take.tokens],
        "segment_tokens": [len(take.tokens) for take in takes],
        "chunk_samples": list(map(len, chunks)),
        "mel": np.concatenate([take.track.mel for take in takes]).T,
        "audio": np.concatenate(chunks)[:: params["audio_stride"]],
    }


STAGES: dict[str, PackStage] = {
    "text": _text,
    "resample": lambda _, params, inputs: {"audio": resample(_samples(inputs["pcm"]), params["rate"], params["to"])},
    "whisper_mel": lambda _, params, inputs: {"features": whisper_mel(_samples(inputs["pcm"])).T},
    "fbank": lambda _, params, inputs: {"features": kaldi_fbank(_samples(inputs["pcm"]))},
    "prompt_mel": lambda _, params, inputs: {"features": prompt_mel(_samples(inputs["pcm"])).T},
    "prompt": _prompt,
    "lm": _lm,
    "sampler": _sampler,
    "lm_generate": _lm_generate,
    "fixed_noise": _fixed_noise,
    "flow_encoder": _flow_encoder,
    "estimator": _estimator,
    "flow": lambda model, params, inputs: {"mel": model.solver.solve([_flow_task(params, inputs)])[0].T},
    "hift_f0": _hift_f0,
    "hift_source": _hift_source,
    "hift_decode": _hift_decode,
    "hift": _hift,
    "hift_stream": _hift,
    "tts": _tts,
}
