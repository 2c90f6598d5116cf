"""YuE2 under teacher forcing."""

from dataclasses import replace

import numpy as np

from jaxaudio.models.forcing import Outputs, Pairs, Stage, Study, Take
from jaxaudio.models.yue2.acoustic import completed
from jaxaudio.models.yue2.decoder import Tokens
from jaxaudio.models.yue2.model import YuE2
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.tokenizer import SEMANTIC
from jaxaudio.runtime.ladder import stacked
from jaxaudio.runtime.torch_noise import TorchNoise

_EXAMPLE_STEPS = 4  # every step runs the same network


def _example(model: YuE2, text: str, seed: int, seconds: float) -> SongRequest:
    settings = {"seed": seed, "force_seconds": seconds, "steps": _EXAMPLE_STEPS}
    return SongRequest("folk, warm vocal", f"[Verse]\n{text}", cot="off", cfg_scale=1, **settings)  # type: ignore[arg-type]


def _sample(model: YuE2, request: SongRequest) -> Take:
    song = model.generate_semantic(request)
    return {"song": song, "prefix": song.prefix, "codes": song.codes}


def _semantic(model: YuE2, takes: list[Take]) -> list[Outputs]:
    """The logits of the conditioned branch, before guidance."""
    decoder, rows = model.stages.decoders[SEMANTIC.name], model.ladders["batch"].fit(len(takes))
    predict = next(program for program in model.programs if program.name == f"{SEMANTIC.name}_logits")
    sequences: list[Tokens] = [model.requests.sequence(replace(take["song"], codes=None)) for take in takes]
    for sequence in sequences:
        del sequence.prompts[1:]
    fed = [np.append(take["prefix"][-1], take["codes"][:-1] + SEMANTIC.first).astype(np.int32) for take in takes]
    capacity = decoder.capacities.fit(max(len(take["prefix"]) + len(take["codes"]) for take in takes))
    state, steps = decoder.prefill(sequences, rows, capacity), []
    with model.stages.residency.holding("tokens"):
        for pending in stacked(fed, rows, max(map(len, fed))).T:
            state, logits = predict(state._replace(pending=pending.copy()))
            steps.append(np.asarray(logits, np.float32))
    logits = np.stack(steps, axis=1)
    return [{"logits": logits[row, : len(tokens)]} for row, tokens in enumerate(fed)]


def _acoustic(model: YuE2, takes: list[Take]) -> list[Outputs]:
    def solved(take: Take) -> np.ndarray:
        request = take["song"].request
        noise = TorchNoise(request.seed).normal(len(take["codes"]), model.lm_config.latent_dim)
        return completed(model.stages.acoustic.solve(take["prefix"], take["codes"], noise, request.steps))

    return [{"latents": solved(take)} for take in takes]


def _vae(model: YuE2, takes: list[Take]) -> list[Outputs]:
    return [{"audio": completed(model.stages.codec.decode(take["latents"]))} for take in takes]


def _tiled(model: YuE2, take: Take) -> Pairs:
    """A song is not streamed, but a long one is decoded in tiles."""
    latents = take["latents"]
    core = min(model.tile_frames, len(latents)) // 2 or 1
    return {"vae": (take["audio"], completed(model.stages.codec.decode(latents, core)))}


STUDY = Study(
    example=_example,
    sample=_sample,
    stages={
        "semantic": Stage(_semantic),
        "acoustic": Stage(_acoustic),
        "vae": Stage(_vae, follows=True, is_codec=True),
    },
    streamed=_tiled,
)
