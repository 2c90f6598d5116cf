"""What every model offers, whatever it makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxaudio.errors import check_choice, check_number, warn
from jaxaudio.nn.storage import STORAGE_TYPES
from jaxaudio.runtime.devices import find_device
from jaxaudio.runtime.engine import Engine, Job
from jaxaudio.runtime.ladder import Ladder, Rungs, choose_ladders
from jaxaudio.runtime.memory import MemoryPlan, free_memory, parse_size
from jaxaudio.runtime.program import CompileTask, Programs, compile_all
from jaxaudio.weights.checkpoint import Checkpoint

Arrays = Mapping[str, np.ndarray]
# Runs one case of a reference pack: (model, params, inputs) to outputs.
PackStage = Callable[[Any, dict[str, Any], Arrays], Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `load`. A family with more of its own extends this."""

    weights: str | None = None
    codec_weights: str | None = None
    device: Any = None
    batch_size: int | None = None
    memory: int | str | None = None
    rungs: Rungs | None = None

    def __post_init__(self) -> None:
        check_choice("weights", self.weights, STORAGE_TYPES)
        check_choice("codec_weights", self.codec_weights, STORAGE_TYPES)
        check_number("batch_size", self.batch_size, 1, 4096, whole=True)


class Model(ABC):
    """Constructing one reads only its config and tokenizer, which is enough to check requests and plan memory."""

    family: ClassVar[str]
    request_type: ClassVar[type]  # a frozen dataclass
    options_type: ClassVar[type[Options]] = Options
    sample_rate: int

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.device: jax.Device = find_device(options.device)
        self.on_cpu = self.device.platform == "cpu"
        weights, codec_weights = self.default_storage()
        self.weights = options.weights or weights
        self.codec_weights = options.codec_weights or ("f32" if options.weights == "f32" else codec_weights)
        self.ladders = choose_ladders(self.default_rungs(), options.rungs)
        self.budget = free_memory(self.device) if options.memory is None else parse_size(options.memory)
        self.programs = Programs(self.device)

    @classmethod
    @abstractmethod
    def published(cls, name: str) -> Checkpoint | None:
        """The checkpoint behind one of this family's names or hub ids. Downloads nothing yet."""

    @classmethod
    @abstractmethod
    def names(cls) -> list[str]: ...

    @classmethod
    @abstractmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Whether a folder or hub repository has this family's layout."""

    @abstractmethod
    def default_storage(self) -> tuple[str, str]:
        """Of the transformers and of the codec: the fastest that keep quality on this device."""

    @abstractmethod
    def default_rungs(self) -> dict[str, tuple[int, ...]]:
        """By ladder. "batch" counts the rows that decode together."""

    @abstractmethod
    def contents(self) -> tuple[list[str], list[str]]:
        """The checkpoint's small files and its weight files: what `convert` copies."""

    @abstractmethod
    def plan_for(self, batch_size: int) -> MemoryPlan: ...

    @abstractmethod
    def _load(self) -> None:
        """Read the weights onto the default device and create the programs."""

    @abstractmethod
    def check(self, request: Any) -> None:
        """Refuse a request that cannot be served, as far as that can be told without weights."""

    @abstractmethod
    def prepare(self, request: Any, stream: bool = False) -> Job:
        """Check a request and do the host's work on its text and voice. Safe on any thread."""

    @abstractmethod
    def _new_engine(self, batches: Ladder) -> Engine: ...

    @abstractmethod
    def compile_tasks(self, batches: Ladder) -> Iterable[CompileTask]: ...

    @abstractmethod
    def workload(self, seed: int, seconds: float | None = None) -> Any:
        """The benchmark's request, of a forced length."""

    @abstractmethod
    def pack_stages(self) -> Mapping[str, PackStage]: ...

    @property
    def name(self) -> str:
        return self.checkpoint.label

    @property
    def is_noise(self) -> bool:
        return self.checkpoint.is_noise

    def warn_if_noise(self) -> None:
        if self.is_noise:
            warn(f"{self.name} has random weights, so its audio is noise.")

    @cached_property
    def batch_size(self) -> int:
        """The user's choice, or else the highest rung that fits the memory budget."""
        rungs = self.ladders["batch"].rungs
        fitting = (rung for rung in reversed(rungs) if self.plan_for(rung).peak <= self.budget)
        return self.options.batch_size or next(fitting, rungs[0])

    def memory_plan(self) -> MemoryPlan:
        return self.plan_for(self.batch_size)

    def load(self) -> Self:
        remedy = "Use a smaller batch size or narrower weights, or raise the budget."
        self.memory_plan().require(self.budget, f"{self.name} at batch {self.batch_size}", remedy)
        with jax.default_device(self.device):
            self._load()
        return self

    def new_engine(self, batch_size: int | None = None) -> Engine:
        """An engine with its own slots, sharing this model's weights and programs."""
        return self._new_engine(self.ladders["batch"].ending_at(batch_size or self.batch_size))

    @cached_property
    def engine(self) -> Engine:
        """The engine behind this model's own methods."""
        return self.new_engine()

    def warm_up(self, batch_size: int | None = None) -> None:
        """Compile every program on the ladders now, on several threads, and not on first use."""
        compile_all(self.compile_tasks(self.ladders["batch"].ending_at(batch_size or self.batch_size)))

    def release(self) -> None:
        """Drop compiled programs and caches. The weights stay, and the next request compiles again."""
        self.__dict__.pop("engine", None)
        self.programs.release()
