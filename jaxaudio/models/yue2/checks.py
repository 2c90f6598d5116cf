"""YuE2 for `verify`: the packs' cases and the teacher-forced stages, on the programs that songs use."""

from dataclasses import replace
from functools import reduce

import numpy as np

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
    decoded_positions,
    first_positions,
    prefilled,
)
from jaxaudio.models.yue2.codec import upsampled_length
from jaxaudio.models.yue2.config import LMConfig
from jaxaudio.models.yue2.decoding import Rules, distribution
from jaxaudio.models.yue2.model import YuE2
from jaxaudio.models.yue2.networks import BOUNDARY_ROWS
from jaxaudio.models.yue2.recipe.acoustic import chunks_of
from jaxaudio.models.yue2.request import MAX_PENALTY_WINDOW, Sampling, SongRequest
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.models.yue2.text import PLAN, SEMANTIC, Phase
from jaxaudio.runtime.ladder import padded, stacked
from jaxaudio.runtime.stages import completed
from jaxaudio.runtime.torch_noise import TorchNoise

_PHASES = {"abc": PLAN, "semantic": SEMANTIC}
_EXAMPLE_STEPS = 4  # every step runs the same network


def _choices(phase: Phase, ids: np.ndarray) -> np.ndarray:
    return np.where(ids == phase.end, phase.size, ids - phase.first).astype(np.int32)


def _planned(model: YuE2, params: Params, inputs: Arrays) -> SongResult:
    song = model.prepare(SongRequest.from_json(params["request"], None)).song
    if "abc_ids" not in inputs:
        return song
    return replace(song, abc_ids=inputs["abc_ids"], prefix=model.tokenizer.prefix(song.request, inputs["abc_ids"]))


def _prompt(model: YuE2, params: Params, inputs: Arrays) -> Params:
    song = _planned(model, params, inputs)
    if song.abc_ids is None:
        return {"prefix": model.tokenizer.planning_prompt(song.request)}
    return {"prefix": song.prefix, "negative": model.tokenizer.negative_prefix(song.request, song.abc_ids)}


def forced_logits(model: YuE2, phase: Phase, prompts: list[np.ndarray], forced: list[np.ndarray]) -> list[np.ndarray]:
    """For each row, the raw logits [1 + forced, choices]: after its prompt, then after each of its `forced` ids."""
    decoder, rows = model.recipe.decoders[phase.name], model.ladders["batch"].fit(len(prompts))
    fed = [np.append(prompt[-1], ids).astype(np.int32) for prompt, ids in zip(prompts, forced, strict=True)]
    length = max(len(prompt) + len(ids) for prompt, ids in zip(prompts, forced, strict=True))
    state, steps = prefilled(decoder, [prompt.astype(np.int32) for prompt in prompts], rows, length), []
    for pending in stacked(fed, rows, max(map(len, fed))).T:
        state, logits = decoder.predict(state._replace(pending=pending.copy()))
        steps.append(np.asarray(logits, np.float32))
    return [row[: len(ids)] for row, ids in zip(np.stack(steps, axis=1), fed, strict=False)]


def _ar(model: YuE2, params: Params, inputs: Arrays) -> Params:
    phase = _PHASES[params["phase"]]
    (logits,) = forced_logits(model, phase, [inputs["prefix"]], [inputs["forced"]])
    return {"logits": logits[:, _choices(phase, inputs["logit_ids"])]}


def _sampler(model: YuE2, params: Params, inputs: Arrays) -> Params:
    phase, sampling = _PHASES[params["phase"]], Sampling(**params["sampling"])
    logits = np.full((2, model.lm_config.vocab_size), params["fill"], np.float32)
    logits[:, inputs["ids"]] = inputs["logits"], inputs.get("negative_logits", inputs["logits"])
    history = padded(_choices(phase, inputs["history"])[::-1][:MAX_PENALTY_WINDOW], MAX_PENALTY_WINDOW)
    rules = Rules.idle(2)
    rules.assign([0, 1], sampling, params["cfg_scale"], params["cot"])
    program = model.programs.once("sampler", distribution)
    counts = np.full(2, len(inputs["history"]), np.int32)
    rung = model.recipe.decoders[phase.name].top_k_rung(sampling.top_k)
    outputs = program(logits[:, phase.ids], np.stack([history] * 2), counts, rules, rung=rung)
    choices, weights = (np.asarray(output)[0] for output in outputs)
    ids, weights = phase.ids[choices[weights > 0]], weights[weights > 0]
    return {"ids": np.sort(ids), "probs": weights[np.argsort(ids)] / weights.sum()}


def _plan(model: YuE2, params: Params, inputs: Arrays) -> Params:
    song = model.plan(params["request"])
    return {"abc_ids": song.abc_ids, "abc": song.abc, "truncated": song.abc_truncated, "prefix": song.prefix}


def _semantic_case(model: YuE2, params: Params, inputs: Arrays) -> Params:
    song = model.generate_semantic(_planned(model, params, inputs))
    return {"codes": song.codes, "truncated": song.semantic_truncated}


def _nar_velocity(model: YuE2, params: Params, inputs: Arrays) -> Params:
    return {"velocity": model.recipe.acoustic.velocity(inputs["prefix"], inputs["codes"], inputs["state"], params["t"])}


def _nar_solve(model: YuE2, params: Params, inputs: Arrays) -> Params:
    chunks = chunks_of(inputs["prefix"], inputs["codes"], inputs["noise"], params["steps"], params["context"])
    return {"latents": np.concatenate([model.recipe.acoustic.solve_alone(chunk) for chunk in chunks])}


def _vae_decode(model: YuE2, params: Params, inputs: Arrays) -> Params:
    latents = inputs["latents"]
    return {"audio": completed(model.recipe.codec.decode(latents, params["core_frames"] or len(latents)))}


def _vae_encode(model: YuE2, params: Params, inputs: Arrays) -> Params:
    mean, stdev = model.encode_audio(inputs["audio"])
    return {"mean": mean, "stdev": stdev, "sample": mean + stdev * inputs["noise"]}


def _song(model: YuE2, params: Params, inputs: Arrays) -> Params:
    song = model.run(params["request"], steps=params["steps"])
    return vars(song) | {"audio": song.audio and song.audio.samples}


PACK_STAGES: dict[str, PackStage] = {
    "tokenize": lambda model, params, inputs: {"ids": model.tokenizer.encode(params["text"])},
    "detokenize": lambda model, params, inputs: {"text": model.tokenizer.decode(inputs["ids"])},
    "prompt": _prompt,
    "ar": _ar,
    "sampler": _sampler,
    "plan": _plan,
    "semantic": _semantic_case,
    "noise": lambda model, params, inputs: {"noise": TorchNoise(params["seed"]).normal(params["frames"], 64)},
    "nar_velocity": _nar_velocity,
    "nar_solve": _nar_solve,
    "vae_decode": _vae_decode,
    "vae_encode": _vae_encode,
    "song": _song,
}


def _example(model: YuE2, text: str, seed: int, seconds: float) -> SongRequest:
    settings = {"seed": seed, "force_seconds": seconds, "steps": _EXAMPLE_STEPS}
    return SongRequest("folk, warm vocal", f"[Verse]\n{text}", cot="off", cfg_scale=1, **settings)  # type: ignore[arg-type]


def _sample(model: YuE2, request: SongRequest) -> Sample:
    song = model.generate_semantic(request)
    return {"song": song, "prefix": song.prefix, "codes": song.codes}


def _semantic(model: YuE2, samples: list[Sample]) -> list[Outputs]:
    """The logits of the conditioned branch, before guidance."""
    prompts, forced = [each["prefix"] for each in samples], [each["codes"][:-1] + SEMANTIC.first for each in samples]
    return [{"logits": logits} for logits in forced_logits(model, SEMANTIC, prompts, forced)]


def _acoustic(model: YuE2, samples: list[Sample]) -> list[Outputs]:
    return [{"latents": model.synthesize_latents(sample["song"])} for sample in samples]


def _vae(model: YuE2, samples: list[Sample]) -> list[Outputs]:
    return [{"audio": completed(model.recipe.codec.decode(sample["latents"]))} for sample in samples]


def _tiled(model: YuE2, sample: Sample) -> Pairs:
    """A song is not streamed, but a long one is decoded in tiles."""
    latents = sample["latents"]
    core = min(model.tile_frames, len(latents)) // 2 or 1
    return {"vae": (sample["audio"], completed(model.recipe.codec.decode(latents, core)))}


def _is_published_size(model: YuE2, request: SongRequest) -> bool:
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers")
    return all(getattr(model.lm_config, name) == getattr(LMConfig(), name) for name in sizes)


def _greedy_plan(model: YuE2, request: SongRequest) -> np.ndarray | None:
    greedy = {"temperature": 0, "min_tokens": 8, "max_tokens": 8}
    return model.plan(style=request.style, lyrics=request.lyrics, abc_sampling=greedy).abc_ids


_PUBLIC_VALUES = (
    PublicValue(
        what="text ids",
        stage="text",
        source="VincentGourbin/yue2-mlx-swift, parity/tokenizer_corpus.json at bf6ef4239d80",
        fits=_is_published_size,
        measure=lambda model, request: model.tokenizer.encode("Generate a chord-annotated"),
        expected=(31115, 264, 43221, 12, 3401, 657),
    ),
    PublicValue(
        what="a greedy plan's start",  # the source's request is private, but a score's header hardly depends on it
        stage="plan",
        source="engival/yue2.cpp, convert/STATUS_AR.md at c60406dbf3a2",
        fits=lambda model, request: _is_published_size(model, request) and not model.options.lora,
        measure=_greedy_plan,
        expected=(55, 25, 16, 198, 51, 510, 44, 25),
    ),
)


def _real_prompt(call: ProbedCall) -> list[list[Span]]:
    """The decode step feeds a prompt's last id. The acoustic stage reads the same ids again, which is left out."""
    prompts = (prompt for prompt in call.items if prompt is not None)
    return first_positions([len(prompt) - 1 - call.arguments[2] for prompt in prompts])


def _real_tile(call: ProbedCall) -> list[list[Span]]:
    strides = call.model.vae_config.strides[::-1][: int(call.name.rpartition(".")[2]) + 1]
    return first_positions(reduce(upsampled_length, strides, call.arguments[1]))


STUDY = Study(
    example=_example,
    sample=_sample,
    stages={
        "semantic": ForcedStage(_semantic),
        "acoustic": ForcedStage(_acoustic),
        "vae": ForcedStage(_vae, follows=True, is_codec=True),
    },
    streamed=_tiled,
    public_values=_PUBLIC_VALUES,
    real_parts={
        "prefill": RealParts(_real_prompt),
        PLAN.name: decoded_positions("length"),
        SEMANTIC.name: decoded_positions("length"),
        "latents": RealParts(lambda call: first_positions(call.arguments[1].frames + BOUNDARY_ROWS), are_apart=True),
        "audio": RealParts(_real_tile, are_apart=True),
    },
)
