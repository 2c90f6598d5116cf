"""What every model offers, whatever it makes."""

import pkgutil
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import jax

from jaxaudio.errors import warn
from jaxaudio.models.options import Options
from jaxaudio.models.traits import Traits
from jaxaudio.nn import hopper
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.compilation_cache import Source
from jaxaudio.runtime.devices import find_device
from jaxaudio.runtime.engine import Engine, Recipe
from jaxaudio.runtime.guest import own_settings
from jaxaudio.runtime.job import Job, Usage
from jaxaudio.runtime.ladder import Ladder, choose_ladders
from jaxaudio.runtime.memory import MemoryPlan, free_memory, parse_size
from jaxaudio.runtime.program import CompileTask, Programs, compile_ahead, compile_all, distinct
from jaxaudio.runtime.tracers import Tracers
from jaxaudio.runtime.weight_store import WeightStore
from jaxaudio.weights.checkpoint import Checkpoint
from jaxaudio.weights.loading import Read
from jaxaudio.weights.weight_file import Edits

_MOST_GUESSED = 16  # rungs of a ladder
_FOR_USERS = {
    *("name", "family", "sample_rate", "is_noise", "device", "weights", "codec_weights", "overridden", "batch_size"),
    *("update", "warm_up", "release", "workload", "decode_audio", "encode_audio"),
    *("generate", "stream", "generate_pieces", "generate_batch", "voice", "voice_names", "script"),
    *("run", "run_batch", "plan", "generate_semantic", "synthesize_latents", "backends_used"),
}


class Model(ABC):
    """Constructing one reads only its config and tokenizer, which is enough to check requests and plan memory."""

    traits: ClassVar[Traits]
    sample_rate: int

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint = checkpoint
        self.options = options
        given = options.device
        self.backend = given if isinstance(given, Backend) else Backend.of(find_device(given))
        self.device: Any = self.backend.device
        defaults = self.backend.choose(self.traits.defaults)
        self.loader = self.traits.loader_type(checkpoint, options, self.backend, defaults)
        self.weights, self.codec_weights = self.loader.weights, self.loader.codec_weights
        self.ladders = choose_ladders(defaults.rungs, options.rungs)
        if options.memory is None:
            self.budget = free_memory(self.device) if self.device else sys.maxsize
        else:
            self.budget = parse_size(options.memory)
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    @abstractmethod
    def _plan_for(self, batch_size: int) -> MemoryPlan: ...

    @abstractmethod
    def check(self, request: Any) -> None:
        """Refuse a request that cannot be served, as far as that can be told without weights."""

    @abstractmethod
    def prepare(self, request: Any, stream: bool = False) -> Job:
        """Check a request and do the host's work on its text and voice. Safe on any thread."""

    @abstractmethod
    def _new_recipe(self) -> Recipe: ...

    @abstractmethod
    def workload(self, seed: int, seconds: float | None = None) -> Any:
        """The request that `jaxaudio bench` times. It makes exactly `seconds` of audio: 10 by default, 60 in a song."""

    @property
    def family(self) -> str:
        return self.loader.family

    @property
    def name(self) -> str:
        return self.checkpoint.label

    @property
    def is_noise(self) -> bool:
        return self.checkpoint.is_noise

    @property
    def overridden(self) -> dict[str, str]:
        """The storage type of each layer that `override` names."""
        return self.loader.overridden

    @cached_property
    def batch_size(self) -> int:
        """The user's choice, or else the highest rung that fits the memory budget."""
        rungs = self.ladders["batch"].rungs
        fitting = (rung for rung in reversed(rungs) if self._plan_for(rung).peak <= self.budget)
        return self.options.batch_size or next(fitting, rungs[0])

    def memory_plan(self, batch_size: int | None = None) -> MemoryPlan:
        return self._plan_for(batch_size or self.batch_size)

    @property
    def _saves_memory(self) -> bool:
        """Whether only one part of the weights is on the device at a time."""
        return False

    @property
    def compiles_ahead(self) -> bool:
        """A guess takes in whole ladders. That is too much where every length is a rung, as it is in `verify`."""
        return self.backend.compiles_ahead and all(len(each.rungs) <= _MOST_GUESSED for each in self.ladders.values())

    @cached_property
    def programs(self) -> Programs:
        weights = WeightStore(self.device, self.loader.part_shapes, self._saves_memory)
        # The weights' values are arguments, and so a fine-tune shares its base model's programs.
        options = replace(self.options, device=None, batch_size=None, memory=None, rungs=None)
        identity = type(self), self.loader.config, options, dict(self.ladders), jax.tree.flatten(weights.shapes)
        modules = [kind.__module__ for kind in type(self).__mro__ if issubclass(kind, Model)]
        modules += ["jaxaudio.nn.kernels.step"] if self.backend.kernels else []
        if self.backend.matrix_kernels:
            modules += [module.name for module in pkgutil.iter_modules(hopper.__path__, f"{hopper.__name__}.")]
            modules += ["jaxaudio.nn.qwen_kernels.layers"]
        programs = Programs(self.backend, weights, source := Source(identity, modules))
        if self.backend.traces_apart:
            alike = replace(self.options, device=replace(self.backend, device=None), memory=self.budget)
            programs.tracers = Tracers(source, partial(_programs_of, type(self), self.checkpoint, alike))
        return programs

    @cached_property
    def recipe(self) -> Any:
        return self._new_recipe()

    def load(self, networks: Any = None) -> Self:
        """Read the weights onto the device. Those that `networks` holds take the place of the checkpoint's."""
        remedy = "Use a smaller batch size or narrower weights, or raise the budget."
        self.memory_plan().require(self.budget, f"{self.name} at batch {self.batch_size}", remedy)
        edits = {} if networks is None else self.loader.edits_in(networks)
        read, recipe = self.loader.reader(), self.recipe
        if self.compiles_ahead:
            compile_ahead(recipe.likely_tasks(recipe.stages(self._batches(None), Usage()), []))
        with own_settings():
            self._load(self.loader.part_shapes, edits, read)
        return self

    def update(self, networks: Any) -> None:
        """Use the weights of `networks`, or of a part of them, from now on. Nothing compiles again.

        Weights that it leaves out stay as they are. It is refused while a request runs or a stream is open.
        """
        edits = self.loader.edits_in(networks)
        with own_settings(), ExitStack() as stack:
            for engine in list(self._engines):
                stack.enter_context(engine.kept_idle(f"{self.name} cannot be updated while it has requests running."))
            parts = self.loader.parts_with(edits)
            self._load(parts, {**self.loader.edits, **edits}, self.loader.reader())
            self._drop_caches()

    def _load(self, parts: Collection[str], edits: Edits, read: Read) -> None:
        self.loader.load(self.programs.weights, parts, edits, read)

    def _batches(self, batch_size: int | None) -> Ladder:
        return self.ladders["batch"].ending_at(batch_size or self.batch_size)

    def new_engine(self, batch_size: int | None = None) -> Engine:
        """An engine with its own slots, sharing this model's weights and programs."""
        self._engines.add(engine := Engine(self.recipe, self._batches(batch_size), self.compiles_ahead))
        return engine

    @cached_property
    def engine(self) -> Engine:
        """The engine behind this model's own methods."""
        return self.new_engine()

    def _more_compile_tasks(self) -> Iterator[CompileTask]:
        """Those that belong to no stage."""
        yield from ()

    def compile_tasks(self, batch_size: int | None = None) -> list[CompileTask]:
        """Every program on the ladders. The later stages come first, since they take longest."""
        stages = reversed(self.recipe.stages(self._batches(batch_size), Usage()))
        tasks = [*(task for stage in stages for task in stage.compile_tasks()), *self._more_compile_tasks()]
        return list(distinct(tasks))

    def warm_up(self, batch_size: int | None = None) -> None:
        """Compile the programs for every shape bucket now, on several threads, instead of on first use."""
        compile_all(self.compile_tasks(batch_size))
        self.programs.end_tracers()

    def _drop_caches(self) -> None:
        self.recipe.drop_caches()

    def release(self) -> None:
        """End the model's threads, and drop its compiled programs and caches. The weights stay, and it still works."""
        for engine in list(self._engines):
            engine.end_threads()
        self.__dict__.pop("engine", None)
        self.programs.release()
        self._drop_caches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __dir__(self) -> list[str]:
        """Completion offers what the manual describes. The rest is for the engine, the commands and new families."""
        return [name for name in super().__dir__() if name.startswith("_") or name in _FOR_USERS]


def _programs_of(kind: type[Model], checkpoint: Checkpoint, options: Options) -> Programs:
    model = kind(checkpoint, options)
    model.recipe  # noqa: B018  (which adds them)
    return model.programs


def warn_if_noise(model: Model) -> None:
    if model.is_noise:
        warn(f"{model.name} has random weights, so its audio is noise.")
