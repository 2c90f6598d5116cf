"""Records YuE2's cases from upstream's `yue2` package, with its language model in float32."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import yue2
from pack_writer import PackWriter
from yue2 import nar, protocol, sampling
from yue2.modeling_vae import YuE2VAE
from yue2.modeling_yue2 import YuE2ForCausalLM
from yue2.pipeline import YuE2Pipeline

STYLES = ["folk, warm vocal, acoustic guitar", "slow jazz, piano", "rock, 120 bpm"]
REQUEST: dict[str, Any] = {"style": STYLES[0], "lyrics": "[Verse]\nRain on the road\nI'm walking home", "seed": 7}
SCORE = 'X:1\nM:4/4\nL:1/8\nK:G\n"G" G2 AB d4|'
TEXT = "Cafe\u0301 au lait, it's 1984!\r\n\n  雨の道 <abc> 🎵"
FRAMES, GREEDY_TOKENS, ODE_STEPS = 24, 12, 2  # every step runs the same network, so a few say enough
LEAST_LEAD = 0.01  # of a greedy pick over the next best; float32's rounding moves a logit far less


def load(pack: PackWriter) -> Any:
    config = protocol.GenerationConfig.from_dict(pack.settings["generation"] | {"ode_steps": ODE_STEPS})
    folders = pack.checkpoint / "model", pack.checkpoint / "vae"
    pipeline = YuE2Pipeline(*folders, device="cpu", backend="torch-eager", generation_config=config, progress=False)
    # Left to itself, the pipeline loads this in bfloat16.
    pipeline._model = YuE2ForCausalLM.from_pretrained(folders[0], torch_dtype=torch.float32).eval()
    return pipeline


def record_text(pack: PackWriter, pipeline: Any) -> None:
    tokenizer = pipeline.tokenizer
    ids = tokenizer.encode(TEXT)
    pack.add("tokenize", "tokenize", {}, {"ids": ids}, {"text": TEXT})
    ids = [*ids[:-1], protocol.ABC_END]
    pack.add("detokenize", "detokenize", {"ids": ids}, {"text": tokenizer.decode(ids)})
    for fields in ({"cot": "full"}, {"cot": "melody", "abc": SCORE}, {"cot": "off"}):
        request = protocol.SongRequest(**REQUEST, **fields)
        outputs = {"prefix": protocol.token_prefixes(request, tokenizer)}
        if request.cot != "full":
            outputs["negative"] = protocol.negative_prefix(request, tokenizer, tokenizer.encode(request.abc or ""))
        pack.add(f"prompt_{request.cot}", "prompt", {}, outputs, {"request": REQUEST | fields})


def record_phase(pack: PackWriter, pipeline: Any, phase: str, prefix: list[int], forced: list[int]) -> None:
    """The logits after each forced token, and what the sampler makes of the last of them."""
    logits = pipeline._model(torch.tensor([prefix + forced]), use_cache=False, logits_to_keep=len(forced) + 1).logits[0]
    first, size, end = {
        "abc": (0, protocol.EOD, protocol.ABC_END),
        "semantic": (protocol.CODEC_OFFSET, protocol.CODEC_SIZE, protocol.MUSIC_END),
    }[phase]
    ranked = logits[:, first : first + size].topk(256).indices.numpy() + first
    ids = np.unique([*ranked[:, :8].flat, *range(first, first + size, size // 256), end])
    inputs = {"prefix": prefix, "forced": forced, "logit_ids": ids}
    pack.add(f"ar_{phase}", "ar", inputs, {"logits": logits[:, ids]}, {"phase": phase})

    ids, settings, fill = np.unique([*ranked[-1], end]), getattr(pipeline.generation_config, phase), -1e4
    history = [*forced, *ranked[-1, [0, 0, 2]].tolist()]  # so that the penalty falls on likely tokens
    row = torch.full_like(logits[-1:], fill)
    row[0, ids] = logits[-1, ids]
    probabilities = sampling.distribution(row, settings, history, len(history), phase)[0].softmax(0)
    kept = probabilities.nonzero()[:, 0]
    params = {"phase": phase, "cot": "full", "cfg_scale": 1.0, "sampling": asdict(settings), "fill": fill}
    inputs = {"ids": ids, "logits": row[0, ids], "history": history}
    pack.add(f"sampler_{phase}", "sampler", inputs, {"ids": kept, "probs": probabilities[kept]}, params)


def record_acoustic(pack: PackWriter, model: Any, prefix: list[int], codes: list[int]) -> Any:
    """Returns the latents [frames, 64]."""
    seed, t = REQUEST["seed"], 0.6
    (chunk,) = nar.song_chunks(prefix, codes, seed)
    pack.add("noise", "noise", {}, {"noise": chunk.noise}, {"seed": seed, "frames": len(codes)})
    inputs = {"prefix": prefix, "codes": codes}
    velocity = nar.CachedNAR(model, chunk).velocity(chunk.noise, math.log(t / (1 - t)))
    pack.add("nar_velocity", "nar_velocity", inputs | {"state": chunk.noise}, {"velocity": velocity}, {"t": t})
    params = {"steps": ODE_STEPS, "context": len(prefix) + len(codes) + 9}  # two chunks, of unequal lengths
    latents = nar.synthesize(model, prefix, codes, seed, **params)
    pack.add("nar_solve", "nar_solve", inputs | {"noise": chunk.noise}, {"latents": latents}, params)
    return latents


def record_vae(pack: PackWriter, latents: Any) -> None:
    vae = YuE2VAE.from_pretrained(pack.checkpoint / "vae")
    audio = vae.decode(latents.T[None])
    whole = {"core_frames": None, "halo_frames": None}
    pack.add("vae_decode", "vae_decode", {"latents": latents}, {"audio": audio[0].T}, whole)
    tiles = {"core_frames": len(latents) // 4, "halo_frames": vae.config.decode_halo_frames}
    tiled = vae.decode_tiled(latents.T[None], **tiles)
    pack.add("vae_decode_tiled", "vae_decode", {"latents": latents}, {"audio": tiled[0].T}, tiles)
    audio = audio.clamp(-1, 1)
    sample, parts = vae.encode(audio, sample=True, generator=torch.Generator().manual_seed(0), return_info=True)
    noise = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0))
    outputs = {"mean": parts["mean"][0].T, "stdev": parts["stdev"][0].T, "sample": sample[0].T}
    pack.add("vae_encode", "vae_encode", {"audio": audio[0].T, "noise": noise[0].T}, outputs)


def greedy(run: Callable[[dict[str, Any]], Any]) -> tuple[Any, dict[str, Any]] | None:
    """What `run(settings)` picks before the first close call, and those settings. None if that is the first pick."""
    leads, distribution = [], sampling.distribution

    def watched(*arguments: Any, **keywords: Any) -> Any:
        scores = distribution(*arguments, **keywords)
        best, second = scores.flatten().topk(2).values.tolist()
        leads.append(best - second)
        return scores

    def settings(count: int) -> dict[str, Any]:
        return {"temperature": 0.0, "min_tokens": count, "max_tokens": count}

    with mock.patch.object(sampling, "distribution", watched):
        result = run(settings(GREEDY_TOKENS))
    count = next((step for step, lead in enumerate(leads) if lead < LEAST_LEAD), GREEDY_TOKENS)
    if count == 0:
        return None
    return result if count == GREEDY_TOKENS else run(settings(count)), settings(count)


def record_song(pack: PackWriter, pipeline: Any, fields: dict[str, Any]) -> bool:
    """The pipeline from end to end. False if it begins with a close call."""
    plan_with = partial(pipeline.plan, request=protocol.SongRequest(**fields))
    if not (planned := greedy(lambda settings: plan_with(abc_sampling=settings))):
        return False
    plan, abc_settings = planned
    if not (sampled := greedy(lambda settings: pipeline.generate_semantic(plan, sampling=settings))):
        return False
    semantic, semantic_settings = sampled
    latents = pipeline.synthesize(semantic)
    outputs = {
        "abc_ids": np.array(plan.abc_ids, np.int32),
        "abc_truncated": plan.truncated,
        "codes": semantic.tokens,
        "semantic_truncated": semantic.truncated,
        "latents": latents,
        "audio": pipeline.decode(latents),
    }
    request = fields | {"abc_sampling": abc_settings, "semantic_sampling": semantic_settings}
    pack.add(f"song_{fields['cot']}", "song", {}, outputs, {"request": request, "steps": ODE_STEPS})
    return True


def main() -> None:
    pack = PackWriter()
    pipeline = load(pack)
    record_text(pack, pipeline)
    plan = pipeline.plan(**REQUEST, abc=SCORE)
    codes = pipeline.generate_semantic(plan, sampling={"min_tokens": FRAMES, "max_tokens": FRAMES}).tokens
    planning_prompt = protocol.token_prefixes(protocol.SongRequest(**REQUEST), pipeline.tokenizer)
    record_phase(pack, pipeline, "abc", planning_prompt, plan.abc_ids)
    record_phase(pack, pipeline, "semantic", plan.prefix, [code + protocol.CODEC_OFFSET for code in codes])
    record_vae(pack, record_acoustic(pack, pipeline._model, plan.prefix, codes))
    for fields in ({"cot": "full", "cfg_scale": 1.5}, {"cot": "off"}):
        if not any(record_song(pack, pipeline, REQUEST | fields | {"style": style}) for style in STYLES):
            raise ValueError("Every song begins with a tie between two tokens. Are the weights sound?")
    pack.finish(f"yue2 {yue2.__version__}")


if __name__ == "__main__":
    main()
