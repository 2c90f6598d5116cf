"""The host's work on a request: its defaults, its prompts, and its place in the context."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.stage_arrays import checked_frames, checked_ids
from jaxaudio.models.yue2.config import GenerationConfig
from jaxaudio.models.yue2.decoding import Tokens
from jaxaudio.models.yue2.recipe.memory import SongSize
from jaxaudio.models.yue2.request import CONTEXT, Sampling, SongRequest
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.models.yue2.text import PLAN, SEMANTIC, Tokenizer

_DEPENDS_ON = {
    "plan": ("style", "lyrics", "cot", "seed", "abc", "abc_sampling"),
    "semantic": ("guidance", "semantic_sampling", "force_seconds"),
    "latents": ("steps",),
}


def _check_context(length: int, sampling: Sampling, name: str) -> None:
    if length + sampling.max_tokens > CONTEXT:
        raise JaxAudioError(
            f"A prompt of {length:,} tokens and up to {sampling.max_tokens:,} more do not fit the context of "
            f"{CONTEXT:,}. Shorten the lyrics or the score, or lower {name}.max_tokens."
        )


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    defaults: GenerationConfig
    frame_rate: float
    latent_dim: int

    def with_defaults(self, request: SongRequest) -> SongRequest:
        return replace(
            request,
            abc_sampling=asdict(self.defaults.abc.overridden("abc_sampling", request.abc_sampling)),
            semantic_sampling=asdict(self.defaults.semantic.overridden("semantic_sampling", request.semantic_sampling)),
            steps=request.steps or self.defaults.ode_steps,
        )

    def begun(self, request: SongRequest) -> SongResult:
        """A song whose plan is finished already, unless a score has to be sampled."""
        if request.cot != "off" and request.abc is None:
            return SongResult(request)
        abc_ids = self.tokenizer.encode(request.abc or "")
        return SongResult(request, request.abc, abc_ids, self.tokenizer.prefix(request, abc_ids))

    def continued(self, earlier: SongResult, request: SongRequest) -> SongResult:
        """`earlier` under `request`, which may differ only in what the finished stages did not use."""
        if not earlier.stages:
            return self.begun(request)
        for stage in earlier.stages:
            for name in _DEPENDS_ON.get(stage, ()):
                before = getattr(earlier.request, name)
                is_unknown = (
                    name in ("abc_sampling", "semantic_sampling", "steps") and not before
                )  # in upstream's plans
                if before != getattr(request, name) and not is_unknown:
                    raise JaxAudioError(
                        f"The song's {stage} stage was made with a different {name.replace('guidance', 'cfg_scale')}. "
                        "Keep that setting to continue it, or start a new song."
                    )
        checked_ids("abc_ids", earlier.abc_ids, PLAN.size)
        if not np.array_equal(earlier.prefix, self.tokenizer.prefix(request, earlier.abc_ids)):  # type: ignore[arg-type]
            raise JaxAudioError("The plan's prefix does not match its request. Was it made with another model?")
        if earlier.codes is not None:
            earlier = replace(earlier, codes=checked_ids("codes", earlier.codes, SEMANTIC.size))
        if earlier.latents is not None:
            earlier = replace(earlier, latents=checked_frames("latents", earlier.latents, self.latent_dim))
        return replace(earlier, request=request)

    def song(self, request: SongRequest, earlier: SongResult | None, codes: Any) -> SongResult:
        """With `codes` to continue from, only the plan of `earlier` is kept, and the seed may differ from its seed."""
        if earlier and codes is not None:
            unmade: dict[str, Any] = dict.fromkeys(("codes", "latents", "audio"))
            earlier = replace(earlier, request=replace(earlier.request, seed=request.seed), **unmade)
            earlier = replace(earlier, semantic_truncated=False)
        song = self.begun(request) if earlier is None else self.continued(earlier, request)
        if (codes := earlier.given_codes if earlier and codes is None else codes) is None:
            return song
        codes, most = checked_ids("codes", codes, SEMANTIC.size), self._semantic_sampling(request).max_tokens
        if len(codes) > most:
            raise JaxAudioError(
                f"The song may have {most:,} codes, and {len(codes):,} are given to continue from. "
                "Give fewer, or raise force_seconds or semantic_sampling.max_tokens."
            )
        return replace(song, given_codes=codes)

    def _semantic_sampling(self, request: SongRequest) -> Sampling:
        sampling = Sampling(**request.semantic_sampling)
        if request.force_seconds is None:
            return sampling
        frames = max(1, round(request.force_seconds * self.frame_rate))
        return replace(sampling, min_tokens=frames, max_tokens=frames)

    def size(self, song: SongResult) -> tuple[SongSize, int]:
        """The most that `song` can grow to, and its prompt's length. Refuses one that is sure to pass the context."""
        request, semantic = song.request, self._semantic_sampling(song.request)
        if song.prefix is None:
            known, planning = len(self.tokenizer.planning_prompt(request)), Sampling(**request.abc_sampling)
            _check_context(known, planning, "abc_sampling")
            shortest, longest = (known + count + 2 for count in (planning.min_tokens, planning.max_tokens))
        else:
            known = shortest = longest = len(song.prefix)
        if "semantic" not in song.stages_left:
            return SongSize(1, longest, 0 if song.codes is None else len(song.codes)), known
        _check_context(shortest, semantic, "semantic_sampling")
        return SongSize(1 if request.guidance == 1 else 2, longest, semantic.max_tokens), known

    def sequence(self, song: SongResult) -> Tokens:
        """For the next sampled stage."""
        request = song.request
        if song.prefix is None or song.abc_ids is None:
            return Tokens(PLAN, [self.tokenizer.planning_prompt(request)], Sampling(**request.abc_sampling), request)
        sampling = self._semantic_sampling(request)
        _check_context(len(song.prefix), sampling, "semantic_sampling")
        negative = [] if request.guidance == 1 else [self.tokenizer.negative_prefix(request, song.abc_ids)]
        return Tokens(SEMANTIC, [song.prefix.astype(np.int32), *negative], sampling, request, song.given_codes)
