"""The stages of YuE2's reference packs, run on the programs that songs use."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxaudio.models.base import Arrays, PackStage
from jaxaudio.models.yue2.acoustic import completed
from jaxaudio.models.yue2.request import MAX_PENALTY_WINDOW, Sampling, SongRequest
from jaxaudio.models.yue2.sampler import Rules, distribution
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.models.yue2.tokenizer import PLAN, SEMANTIC, Phase
from jaxaudio.runtime.ladder import padded
from jaxaudio.runtime.torch_noise import TorchNoise

if TYPE_CHECKING:
    from jaxaudio.models.yue2.model import YuE2

Params = dict[str, Any]
_PHASES = {"abc": PLAN, "semantic": SEMANTIC}


def _choices(phase: Phase, ids: np.ndarray) -> np.ndarray:
    return np.where(ids == phase.end, phase.size, ids - phase.first).astype(np.int32)


def _planned(model: "YuE2", params: Params, inputs: Arrays) -> SongResult:
    song = model.prepare(SongRequest.from_json(params["request"], None)).song
    if "abc_ids" not in inputs:
        return song
    return replace(song, abc_ids=inputs["abc_ids"], prefix=model.tokenizer.prefix(song.request, inputs["abc_ids"]))


def _prompt(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    song = _planned(model, params, inputs)
    if song.abc_ids is None:
        return {"prefix": model.tokenizer.planning_prompt(song.request)}
    return {"prefix": song.prefix, "negative": model.tokenizer.negative_prefix(song.request, song.abc_ids)}


def _ar(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    phase = _PHASES[params["phase"]]
    logits = model.stages.decoders[phase.name].forced_logits(inputs["prefix"], inputs["forced"])
    return {"logits": logits[:, _choices(phase, inputs["logit_ids"])]}


def _sampler(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    phase, sampling = _PHASES[params["phase"]], Sampling(**params["sampling"])
    logits = np.full((2, model.lm_config.vocab_size), params["fill"], np.float32)
    logits[:, inputs["ids"]] = inputs["logits"], inputs.get("negative_logits", inputs["logits"])
    history = padded(_choices(phase, inputs["history"])[::-1][:MAX_PENALTY_WINDOW], MAX_PENALTY_WINDOW)
    rules = Rules.idle(2)
    rules.assign([0, 1], sampling, params["cfg_scale"], params["cot"])
    program = next((known for known in model.programs if known.name == "sampler"), None)
    program = program or model.programs.add("sampler", distribution)
    counts = np.full(2, len(inputs["history"]), np.int32)
    rung = model.stages.decoders[phase.name].top_k_rung(sampling.top_k)
    outputs = program(logits[:, phase.ids], np.stack([history] * 2), counts, rules, rung=rung)
    choices, weights = (np.asarray(output)[0] for output in outputs)
    ids, weights = phase.ids[choices[weights > 0]], weights[weights > 0]
    return {"ids": np.sort(ids), "probs": weights[np.argsort(ids)] / weights.sum()}


def _plan(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    song = model.plan(params["request"])
    return {"abc_ids": song.abc_ids, "abc": song.abc, "truncated": song.abc_truncated, "prefix": song.prefix}


def _semantic(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    song = model.generate_semantic(_planned(model, params, inputs))
    return {"codes": song.codes, "truncated": song.semantic_truncated}


def _nar_velocity(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    return {"velocity": model.stages.acoustic.velocity(inputs["prefix"], inputs["codes"], inputs["state"], params["t"])}


def _nar_solve(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    arrays = inputs["prefix"], inputs["codes"], inputs["noise"]
    return {"latents": completed(model.stages.acoustic.solve(*arrays, params["steps"], context=params["context"]))}


def _vae_decode(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    latents = inputs["latents"]
    return {"audio": completed(model.stages.codec.decode(latents, params["core_frames"] or len(latents)))}


def _vae_encode(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    mean, stdev = model.encode_audio(inputs["audio"])
    return {"mean": mean, "stdev": stdev, "sample": mean + stdev * inputs["noise"]}


def _song(model: "YuE2", params: Params, inputs: Arrays) -> Params:
    song = model.run(params["request"], steps=params["steps"])
    return vars(song) | {"audio": song.audio and song.audio.samples}


PACK_STAGES: dict[str, PackStage] = {
    "tokenize": lambda model, params, inputs: {"ids": model.tokenizer.encode(params["text"])},
    "detokenize": lambda model, params, inputs: {"text": model.tokenizer.decode(inputs["ids"])},
    "prompt": _prompt,
    "ar": _ar,
    "sampler": _sampler,
    "plan": _plan,
    "semantic": _semantic,
    "noise": lambda model, params, inputs: {"noise": TorchNoise(params["seed"]).normal(params["frames"], 64)},
    "nar_velocity": _nar_velocity,
    "nar_solve": _nar_solve,
    "vae_decode": _vae_decode,
    "vae_encode": _vae_encode,
    "song": _song,
}
