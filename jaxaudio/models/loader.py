"""From a checkpoint's files to the frozen weights that programs run."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx

from jaxaudio.files import PathLike
from jaxaudio.models.options import Defaults, Options
from jaxaudio.nn.freeze import Storage, frozen_shapes
from jaxaudio.nn.override import numbered, rules_of, storage_by_layer
from jaxaudio.nn.switched import narrow_only
from jaxaudio.nn.target import tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.guest import own_settings
from jaxaudio.runtime.weight_store import WeightStore
from jaxaudio.weights.checkpoint import Checkpoint
from jaxaudio.weights.converted import convert
from jaxaudio.weights.fingerprint import Fingerprint
from jaxaudio.weights.loading import Published, Read, Tensor, Weights, variables_of
from jaxaudio.weights.weight_file import Edits, WeightFile, variables_in, with_edits


class Loader(ABC):
    """A family's checkpoints, networks and freezing. Constructing one reads only the config."""

    family: ClassVar[str]  # the name of its folder
    parts: ClassVar[tuple[str, ...]] = ("lm", "codec")  # of the weights; each goes to the device whole
    lazy_parts: ClassVar[tuple[str, ...]] = ()  # more of them, which are read on first use
    fits_float16: ClassVar[bool] = False  # trained weights are known to, so a card without bfloat16 takes that
    config: Any = None  # all that it reads from the checkpoint's small files; compiled programs are kept by this

    def __init__(self, checkpoint: Checkpoint, options: Options, backend: Backend, defaults: Defaults) -> None:
        self.checkpoint, self.name, self.options, self.backend = checkpoint, checkpoint.label, options, backend
        takes_float16 = backend.lacks_bfloat16 and self.fits_float16 and defaults.weights == "bf16"
        self.weights = options.weights or ("f16" if takes_float16 else defaults.weights)
        self.codec_weights = options.codec_weights or ("f32" if options.weights == "f32" else defaults.codec_weights)
        self.edits: Edits = {}  # the weights that take the place of the checkpoint's
        self.switches = False  # overridden layers hold their weights in both types; it changes `part_shapes`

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

    def nested_files(self) -> list[str]:
        """The files in subfolders that the model is still read from when an option replaces some of `contents`."""
        return []

    @cached_property
    def abstract(self) -> Any:
        """The networks, with shapes in place of values."""
        return self.define(Weights.abstract())

    @cached_property
    def tensors(self) -> list[Published]:
        return [variable.published for variable in variables_of(self.abstract)]

    def reader(self, files: Mapping[str, WeightFile] | None = None) -> Read:
        """Return a function that reads a published tensor. Every file is checked before any is read."""
        readers = {
            name: file.reader(tensor for tensor in self.tensors if tensor.file == name)
            for name, file in (files or self.weight_files()).items()
        }
        return lambda tensor: readers[tensor.file](tensor)

    def merged(self, tensor: Published, values: Tensor, given: nnx.Variable | None = None) -> Tensor:
        """`values`, with whatever the options merge into that tensor. `given` is the user's variable that held them."""
        return values

    def adapted(self, read: Read) -> Read:
        return lambda tensor: self.merged(tensor, read(tensor))

    def networks(self) -> Any:
        """The networks, with the checkpoint's values."""
        return self.define(Weights(self.adapted(self.reader())))

    def edits_in(self, networks: Any) -> Edits:
        """Copies of the weights in `networks`, so that training may go on to change or donate them."""
        return {
            tensor: self.merged(tensor, np.array(variable.get_value(), np.float32), variable)
            for tensor, variable in variables_in(networks, self.tensors, self.name).items()
        }

    def changes(self) -> list[Any]:
        """For a batch job's fingerprint: how the weights differ from what the files and options say. Usually empty."""
        digests = (
            [tensor.file, tensor.name, hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()]
            for tensor, values in self.edits.items()
        )
        return sorted(digests)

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
        return Storage(kind, read, by_layer=by_layer, switches=self.switches)

    def widest_storage(self, part: str) -> str:
        """Of the types that `part` is given, the one whose activations take the most memory."""
        usual = self.codec_weights if part == "codec" else self.weights
        return max([usual, *self.own_storages(part)], key=self.backend.value_bytes)

    def own_storages(self, part: str) -> list[str]:
        """The storage types that `override` gives to layers of `part`."""
        names = self.layers_in(part) if self.overridden else ()
        return [self.overridden[name] for name in names if name in self.overridden]

    def freeze(self, part: str, read: Read) -> Any:
        """One part of the networks, in the form that programs run."""
        storage = self.storage(self.codec_weights if part == "codec" else self.weights, read)
        return storage.freeze(getattr(self.abstract, part))

    @cached_property
    def _frozen_shapes(self) -> dict[str, tuple[Any, set[Published]]]:
        with own_settings(), tracing_for(self.backend.target()):
            return {part: frozen_shapes(partial(self.freeze, part)) for part in (*self.parts, *self.lazy_parts)}

    @cached_property
    def part_shapes(self) -> dict[str, Any]:
        return {part: shapes for part, (shapes, _) in self._frozen_shapes.items()}

    def parts_with(self, edits: Edits) -> list[str]:
        return [part for part, (_, wanted) in self._frozen_shapes.items() if wanted & edits.keys()]

    def load(self, store: WeightStore, parts: Collection[str], edits: Edits, read: Read) -> None:
        """Freeze `parts` with `edits`, which are kept, since a later update may bring only some of a part."""
        self.edits = edits
        is_over = threading.Event()

        def read_unless_over(tensor: Published) -> Tensor:
            if is_over.is_set():
                raise CancelledError
            return read(tensor)

        store.replace({part: partial(self._build, part, read_unless_over) for part in parts})
        needed = [part for part in parts if part not in self.lazy_parts]
        if store.one_at_a_time or not self.backend.is_accelerator:  # memory is short
            for part in needed:
                store.get(part)
            return
        try:
            with ThreadPoolExecutor(len(self.parts), "load") as pool, ExitStack() as at_the_end:
                at_the_end.callback(is_over.set)  # so that an error or Ctrl-C does not wait for the other parts
                for loaded in as_completed([pool.submit(store.get, part) for part in needed]):
                    loaded.result()
        finally:
            is_over.clear()

    def overriding_in_turn(self, store: WeightStore, part: str) -> Iterator[str]:
        """In place of `load`, for a new float32 model with `switches`, whose `override` names layers of `part`.

        Yields the name of each while it alone has its own storage. The programs compile once for them all, and a part
        is read only if one of them needs it.
        """
        read = self.reader()
        store.replace({each: partial(self._build, each, read) for each in self.part_shapes})
        for number, name in enumerate(self.overridden):
            store.replace({part: partial(narrow_only, store.get(part), number)})
            yield name

    def _build(self, part: str, read: Read) -> Any:
        with tracing_for(self.backend.target()):
            return self.freeze(part, self.fingerprint.watching(with_edits(self.adapted(read), self.edits)))

    def save(self, folder: PathLike, networks: Any = None) -> None:
        """Write the checkpoint as a conversion, with the weights of `networks` in place."""
        variables = {} if networks is None else variables_in(networks, self.tensors, self.name)
        edits = {tensor: variable.get_value() for tensor, variable in variables.items()}
        small_files, _ = self.contents()
        self.reader()  # a file that does not fit is refused now, and not when the conversion is loaded
        weights = {
            file.name: file.edited({tensor.name: value for tensor, value in edits.items() if tensor.file == name})
            for name, file in self.weight_files().items()
        }
        convert(self.checkpoint, self.family, small_files, weights, folder, self._rewritten(edits))

    def _rewritten(self, edits: Edits) -> Mapping[str, bytes]:
        """The new content of those small files that must change when `edits` are saved."""
        return {}
