"""YuE2's weights: their files, their networks, adapters and the frozen form."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

from flax import nnx

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.loader import Loader
from jaxaudio.models.options import Defaults
from jaxaudio.models.yue2.codec import VaeHalf
from jaxaudio.models.yue2.config import (
    CONFIG,
    LM_REPO,
    LM_REVISION,
    TOKENIZER,
    WEIGHTS,
    LMConfig,
    SongOptions,
    Sources,
    VaeConfig,
    is_yue2,
)
from jaxaudio.models.yue2.lora import Adapters
from jaxaudio.models.yue2.networks import Stacks
from jaxaudio.nn.override import numbered
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.weight_store import WeightStore
from jaxaudio.weights.checkpoint import Checkpoint, Hub
from jaxaudio.weights.loading import Published, Read, Tensor, Weights, variables_of
from jaxaudio.weights.weight_file import Edits, WeightFile

_LM_FILE, _VAE_FILE = f"YuE2-3B/{WEIGHTS}", f"YuE2-Vae/{WEIGHTS}"


class SongNetworks(Stacks):
    def __init__(self, weights: Weights, lm: LMConfig, vae: VaeConfig) -> None:
        super().__init__(weights.of_file(_LM_FILE), lm)
        self.codec, self.encoder = (VaeHalf(weights.of_file(_VAE_FILE), vae, name) for name in ("decoder", "encoder"))


class SongLoader(Loader):
    family = "yue2"
    options: SongOptions
    parts, lazy_parts = ("tokens", "flow", "codec"), ("encoder",)

    def __init__(self, checkpoint: Checkpoint, options: SongOptions, backend: Backend, defaults: Defaults) -> None:
        super().__init__(checkpoint, options, backend, defaults)
        self.sources = Sources(checkpoint.origin, options.vae)
        self.lm_config, self.vae_config, self.generation_config = self.sources.configs()
        self.config = self.lm_config, self.vae_config
        if self.lm_config.latent_dim != self.vae_config.latent_dim:
            raise JaxAudioError(f"The two models of {self.name} differ in latent_dim. Are they a pair?")

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return Hub(name, LM_REPO, LM_REVISION) if name in ("yue2", LM_REPO) else None

    @classmethod
    def names(cls) -> list[str]:
        return ["yue2"]

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return is_yue2(checkpoint)

    def define(self, weights: Weights) -> SongNetworks:
        return SongNetworks(weights, self.lm_config, self.vae_config)

    def weight_files(self) -> dict[str, WeightFile]:
        self.sources.state_licence()
        sources = {_LM_FILE: self.sources.lm, _VAE_FILE: self.sources.vae}
        return {name: WeightFile(source.checkpoint, source.name(WEIGHTS)) for name, source in sources.items()}

    @cached_property
    def adapters(self) -> Adapters:
        shapes = {tensor.name: tensor.shape for tensor in self.tensors if tensor.file == _LM_FILE}
        return Adapters(self.options.lora, shapes)

    def merged(self, tensor: Published, values: Tensor, given: nnx.Variable | None = None) -> Tensor:
        held = {} if given is None else dict(given.get_metadata().get("adapters", ()))
        return self.adapters.merged(tensor.name, values, held)

    def networks(self) -> Any:
        """Each variable names the adapters that it holds, so that `load` and `update` do not merge them again."""
        networks = super().networks()
        for variable in variables_of(networks):
            if held := self.adapters.scales_in(variable.published.name):
                variable.set_metadata(adapters=held)
        return networks

    def changes(self) -> list[Any]:
        return super().changes() + self.adapters.fingerprint()

    def layers(self) -> dict[str, Any]:
        halves = self.abstract.codec, self.abstract.encoder
        decoder, encoder = (numbered(f"vae.{half.name}", half.blocks) for half in halves)
        return super().layers() | decoder | encoder

    def freeze(self, part: str, read: Read) -> Any:
        networks = self.abstract
        storage = replace(self.storage(self.weights, read), packs=self.options.packed_projections)
        if part == "tokens":
            return networks.frozen_tokens(storage)
        if part == "flow":
            return storage.freeze(networks.acoustic), storage.freeze(networks.norm)
        return storage.of_kind(self.codec_weights).freeze(getattr(networks, part))

    def contents(self) -> tuple[list[str], list[str]]:
        return self.sources.contents()

    def nested_files(self) -> list[str]:
        lm = self.sources.lm
        return [lm.name(file) for file in (CONFIG, TOKENIZER, WEIGHTS)] if lm.before else []

    def load(self, store: WeightStore, parts: Collection[str], edits: Edits, read: Read) -> None:
        is_first = not store.on_device
        with ThreadPoolExecutor() as pool:
            checks = [pool.submit(source.check_digest) for source in (self.sources.lm, self.sources.vae) if is_first]
            super().load(store, parts, edits, read)
            for check in checks:
                check.result()
