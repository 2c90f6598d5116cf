"""What every model offers, whatever it makes."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from flax import nnx

from jaxaudio.errors import warn
from jaxaudio.files import PathLike
from jaxaudio.models.options import Defaults, Options
from jaxaudio.nn.freeze import Storage, frozen_shapes
from jaxaudio.nn.override import numbered, rules_of, storage_by_layer
from jaxaudio.nn.switched import narrow_only
from jaxaudio.nn.target import tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.devices import find_device
from jaxaudio.runtime.engine import Engine, Recipe
from jaxaudio.runtime.job import Job, Usage
from jaxaudio.runtime.ladder import Ladder, choose_ladders
from jaxaudio.runtime.memory import MemoryPlan, free_memory, parse_size
from jaxaudio.runtime.program import CompileTask, Programs, compile_ahead, compile_all, distinct
from jaxaudio.runtime.weight_store import WeightStore
from jaxaudio.weights.checkpoint import Checkpoint
from jaxaudio.weights.converted import convert
from jaxaudio.weights.fingerprint import Fingerprint
from jaxaudio.weights.loading import Published, Read, Weights, variables_of
from jaxaudio.weights.weight_file import Edits, WeightFile, edits_in, with_edits


class Model(ABC):
    """Constructing one reads only its config and tokenizer, which is enough to check requests and plan memory."""

    family: ClassVar[str]
    request_type: ClassVar[type]  # a frozen dataclass
    options_type: ClassVar[type[Options]] = Options
    defaults: ClassVar[Mapping[str, Defaults]]  # by platform
    parts: ClassVar[tuple[str, ...]] = ("lm", "codec")  # of the weights; each goes to the device whole
    lazy_parts: ClassVar[tuple[str, ...]] = ()  # more of them, which are read on first use
    sample_rate: int

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint = checkpoint
        self.options = options
        given = options.device
        self.backend = given if isinstance(given, Backend) else Backend.of(find_device(given))
        self.device: Any = self.backend.device
        defaults = self.backend.choose(self.defaults)
        self.weights = options.weights or defaults.weights
        self.codec_weights = options.codec_weights or ("f32" if options.weights == "f32" else defaults.codec_weights)
        self.ladders = choose_ladders(defaults.rungs, options.rungs)
        if options.memory is None:
            self.budget = free_memory(self.device) if self.device else sys.maxsize
        else:
            self.budget = parse_size(options.memory)
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._switches = False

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
    def define(self, weights: Weights) -> nnx.Module:
        """The networks, as a plain module."""

    @abstractmethod
    def weight_files(self) -> Mapping[str, WeightFile]:
        """By the name that `define` gives to `Weights.of_file`."""

    @abstractmethod
    def contents(self) -> tuple[list[str], list[str]]:
        """The checkpoint's small files and its weight files: what `convert` copies."""

    @abstractmethod
    def plan_for(self, batch_size: int) -> MemoryPlan: ...

    @abstractmethod
    def check(self, request: Any) -> None:
        """Refuse a request that cannot be served, as far as that can be told without weights."""

    @abstractmethod
    def prepare(self, request: Any, stream: bool = False) -> Job:
        """Check a request and do the host's work on its text and voice. Safe on any thread."""

    @abstractmethod
    def new_recipe(self) -> Recipe: ...

    @abstractmethod
    def workload(self, seed: int, seconds: float | None = None) -> Any:
        """The benchmark's request, of a forced length."""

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

    @cached_property
    def abstract(self) -> Any:
        """The networks, with shapes in place of values."""
        return self.define(Weights.abstract())

    @cached_property
    def tensors(self) -> list[Published]:
        return [variable.published for variable in variables_of(self.abstract)]

    def reader(self, files: Mapping[str, WeightFile] | None = None) -> Read:
        """Of the published tensors. Every file is checked before any is read."""
        readers = {
            name: file.reader(tensor for tensor in self.tensors if tensor.file == name)
            for name, file in (files or self.weight_files()).items()
        }
        return lambda tensor: readers[tensor.file](tensor)

    def adapted(self, read: Read) -> Read:
        """`read`, with whatever the options merge into the weights."""
        return read

    def fingerprinted(self) -> Any:
        """The part of `abstract` whose weights `fingerprint` names."""
        return None

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(variable.published for variable in variables_of(self.fingerprinted()))

    def layers(self) -> dict[str, Any]:
        """Those of `abstract` that can have their own storage, by the names that `capture` gives their outputs."""
        nodes = jax.tree.leaves(self.abstract, is_leaf=lambda node: isinstance(node, Transformer))
        stacks = (numbered(node.name, node.blocks) for node in nodes if isinstance(node, Transformer))
        return {name: block for stack in stacks for name, block in stack.items()}

    @cached_property
    def overridden(self) -> dict[str, str]:
        """The storage of each layer that `override` names."""
        rules = rules_of(self.options.override)
        return storage_by_layer(rules, self.layers(), self.name) if rules else {}

    def layers_in(self, part: str) -> list[str]:
        tensors = self._frozen_shapes[part][1]
        return [name for name, layer in self.layers().items() if variables_of(layer)[0].published in tensors]

    def storage(self, kind: str, read: Read) -> Storage:
        """`kind`, but for the layers that have their own."""
        layers = self.layers() if self.overridden else {}
        by_layer = {id(layers[name]): own for name, own in self.overridden.items()}
        return Storage(kind, read, by_layer=by_layer, switches=self._switches)

    def widest_storage(self, part: str) -> str:
        """Of the types that `part` is given, the one whose activations take the most memory."""
        usual = self.codec_weights if part == "codec" else self.weights
        return max([usual, *self.own_storages(part)], key=self.value_bytes)

    def own_storages(self, part: str) -> list[str]:
        """Those that `override` gives to layers of `part`."""
        names = self.layers_in(part) if self.overridden else ()
        return [self.overridden[name] for name in names if name in self.overridden]

    def value_bytes(self, storage: str) -> int:
        """Of one activation or cache entry."""
        return np.dtype(self.backend.compute_type(storage)).itemsize

    def freeze(self, part: str, read: Read) -> Any:
        """One part of the networks, in the form that programs run."""
        storage = self.storage(self.codec_weights if part == "codec" else self.weights, read)
        return storage.freeze(getattr(self.abstract, part))

    @cached_property
    def _frozen_shapes(self) -> dict[str, tuple[Any, set[Published]]]:
        with tracing_for(self.backend.target()):
            return {part: frozen_shapes(partial(self.freeze, part)) for part in (*self.parts, *self.lazy_parts)}

    @cached_property
    def part_shapes(self) -> dict[str, Any]:
        return {part: shapes for part, (shapes, _) in self._frozen_shapes.items()}

    @property
    def memory_saver(self) -> bool:
        """Whether only one part of the weights is on the device at a time."""
        return False

    @cached_property
    def programs(self) -> Programs:
        return Programs(self.backend, WeightStore(self.device, self.part_shapes, self.memory_saver))

    @cached_property
    def recipe(self) -> Any:
        return self.new_recipe()

    def load(self, networks: Any = None) -> Self:
        """Read the weights onto the device. Those that `networks` holds take the place of the checkpoint's."""
        remedy = "Use a smaller batch size or narrower weights, or raise the budget."
        self.memory_plan().require(self.budget, f"{self.name} at batch {self.batch_size}", remedy)
        edits = {} if networks is None else edits_in(networks, self.tensors, self.name)
        read, recipe = self.reader(), self.recipe
        if self.backend.compiles_ahead:
            compile_ahead(recipe.likely_tasks(recipe.stages(self._batches(None), Usage()), []))
        self._load(self.part_shapes, edits, read)
        return self

    def overriding_in_turn(self, part: str) -> Iterator[str]:
        """In place of `load`, for a new float32 model whose `override` names layers of `part`.

        Yields the name of each while it alone has its own storage. The programs compile once for them all, and a part
        is read only if one of them needs it.
        """
        self._switches = True
        read, store = self.reader(), self.programs.weights
        store.replace({each: partial(self._build, each, read, {}) for each in self.part_shapes})
        for number, name in enumerate(self.overridden):
            store.replace({part: partial(narrow_only, store.get(part), number)})
            yield name

    def update(self, networks: Any) -> None:
        """Use the weights of `networks`, or of a part of them, from now on. Nothing compiles again."""
        edits = edits_in(networks, self.tensors, self.name)
        with ExitStack() as stack:
            for engine in list(self._engines):
                stack.enter_context(engine.kept_idle(f"{self.name} cannot be updated while it has requests running."))
            parts = [part for part, (_, wanted) in self._frozen_shapes.items() if wanted & edits.keys()]
            self._load(parts, edits, self.reader())
            self._drop_caches()

    def _load(self, parts: Collection[str], edits: Edits, read: Read) -> None:
        builders = {}
        for part in parts:
            own = {tensor: edits[tensor] for tensor in self._frozen_shapes[part][1] & edits.keys()}
            kept = {tensor: np.array(value) for tensor, value in own.items()} if part in self.lazy_parts else own
            builders[part] = partial(self._build, part, read, kept)
        self.programs.weights.replace(builders)
        for part in builders:
            if part not in self.lazy_parts:
                self.programs.weights.get(part)

    def _build(self, part: str, read: Read, edits: Edits) -> Any:
        with tracing_for(self.backend.target()):
            return self.freeze(part, self.fingerprint.watching(self.adapted(with_edits(read, edits))))

    def save(self, folder: PathLike, networks: Any = None) -> None:
        """Write the checkpoint as a conversion, with the weights of `networks` in place."""
        edits = {} if networks is None else edits_in(networks, self.tensors, self.name)
        small_files, _ = self.contents()
        self.reader()  # a file that does not fit is refused now, and not when the conversion is loaded
        weights = {
            file.name: file.edited({tensor.name: value for tensor, value in edits.items() if tensor.file == name})
            for name, file in self.weight_files().items()
        }
        convert(self.checkpoint, self.family, small_files, weights, folder)

    def _batches(self, batch_size: int | None) -> Ladder:
        return self.ladders["batch"].ending_at(batch_size or self.batch_size)

    def new_engine(self, batch_size: int | None = None) -> Engine:
        """An engine with its own slots, sharing this model's weights and programs."""
        self._engines.add(engine := Engine(self.recipe, self._batches(batch_size), self.backend.compiles_ahead))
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
        return distinct([*(task for stage in stages for task in stage.compile_tasks()), *self._more_compile_tasks()])

    def warm_up(self, batch_size: int | None = None) -> None:
        """Compile every program on the ladders now, on several threads, and not on first use."""
        compile_all(self.compile_tasks(batch_size))

    def _drop_caches(self) -> None:
        self.recipe.drop_caches()

    def release(self) -> None:
        """Drop compiled programs and caches. The weights stay, and the next request compiles again."""
        self.__dict__.pop("engine", None)
        self.programs.release()
        self._drop_caches()
