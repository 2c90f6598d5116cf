"""A checkpoint is a set of files under their published names, wherever they come from."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_json
from jaxaudio.weights import hub
from jaxaudio.weights.synth import PackTensors
from jaxaudio.weights.tensors import TensorFile, open_tensors

PACK_VERSION = 2  # 1, which a pack need not state, has a recipe for synthetic weights; 2 names a model in its place


class Checkpoint(ABC):
    """`label` is how the user named it. `variant` is the part of a model's name after the colon."""

    is_noise = False  # the weights are random

    def __init__(self, label: str, variant: str | None = None) -> None:
        self.label = label
        self.variant = variant

    @property
    def origin(self) -> "Checkpoint":
        """Whose files these are: its own, unless it is a pack that names a model."""
        return self

    @abstractmethod
    def _locate(self, name: str) -> Path | None: ...

    def find(self, name: str) -> Path | None:
        """A file by its published name, or by an hf:// URL; None if the checkpoint has no such file."""
        try:
            return hub.fetch(name) if hub.is_address(name) else self._locate(name)
        except hub.NotOnHub:
            return None

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise JaxAudioError(f"The model {self.label} has no file {name}. {self._advice_if_missing(name)}")

    def _advice_if_missing(self, name: str) -> str:
        return "Is the download or copy complete?"

    def is_local(self, name: str) -> bool:
        """Whether the file, or the hf:// URL, can be read without a download. Makes no request."""
        try:
            return bool(hub.cached(name) if hub.is_address(name) else self._locate(name))
        except hub.NotOnHub:
            return False

    def listing(self, pattern: str) -> list[str]:
        """The names that match a glob pattern, where that needs no request."""
        return []

    def tensors(self, name: str) -> TensorFile:
        return open_tensors(self.file(name))


class Folder(Checkpoint):
    def __init__(self, root: Path, label: str, variant: str | None = None) -> None:
        super().__init__(label, variant)
        self.root = root.absolute()
        self._folders: dict[str, list[Path]] = {}  # where each path that the config names is looked for

    def add_config_paths(self, names: Iterable[str]) -> None:
        """These are relative to the config. If the user named that file, upstream's working folder is tried next."""
        folders = [self.root, Path.cwd()] if self.variant else [self.root]
        self._folders |= {name: folders for name in names if not hub.is_address(name) and not Path(name).is_absolute()}

    def _locate(self, name: str) -> Path | None:
        return next(filter(Path.is_file, (folder / name for folder in self._folders.get(name, [self.root]))), None)

    def _advice_if_missing(self, name: str) -> str:
        if name not in self._folders:
            return super()._advice_if_missing(name)
        also = ", or else to the working folder" if self.variant else ""
        return f"Paths in a config are relative to the config's folder, {self.root}{also}."

    def listing(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.root).as_posix() for path in self.root.glob(pattern))


class Hub(Checkpoint):
    """One repository; files are downloaded when first asked for. With no `repo`, only hf:// URLs resolve."""

    def __init__(
        self, label: str, repo: str | None, revision: str | None = None, variant: str | None = None, folder: str = ""
    ) -> None:
        super().__init__(label, variant)
        self.repo = repo
        self.revision = revision
        self._folder = folder  # within the repository, which names are relative to

    def _address(self, name: str) -> str:
        path = posixpath.normpath(posixpath.join(self._folder, name))
        return f"hf://{self.repo}/{path}" + (f"@{self.revision}" if self.revision else "")

    def _locate(self, name: str) -> Path | None:
        return None if self.repo is None else hub.fetch(self._address(name))

    def is_local(self, name: str) -> bool:
        return super().is_local(name if self.repo is None or hub.is_address(name) else self._address(name))


class Synthetic(Checkpoint):
    """No files: the family supplies its published config and stand-ins, and the weights are random."""

    is_noise = True

    def _locate(self, name: str) -> Path | None:
        return None

    def tensors(self, name: str) -> TensorFile:
        raise JaxAudioError(f"{self.label} has no weight files: its values are drawn when it loads.")


class Pack(Folder):
    """A reference pack: small files under `checkpoint/`, and weights rebuilt from the recipe in `pack.json`."""

    is_noise = True
    _keys: tuple[str, ...] = ("family", "seed", "weights", "cases")

    def __init__(self, root: Path, label: str) -> None:
        super().__init__(root / "checkpoint", label)
        self.cases_folder = root.absolute() / "cases"
        self.spec = read_json(root / "pack.json")
        if not isinstance(self.spec, dict) or not set(self._keys) <= self.spec.keys():
            raise JaxAudioError(f"{root / 'pack.json'} must hold {', '.join(self._keys[:-1])} and {self._keys[-1]}.")
        # The VAE that the cases were recorded with, if it is not the checkpoint's own.
        self.options = {"vae": self.spec["vae"]} if self.spec.get("vae") else {}

    def is_local(self, name: str) -> bool:
        return name in self.spec["weights"] or super().is_local(name)

    def tensors(self, name: str) -> TensorFile:
        if name in self.spec["weights"]:
            return PackTensors(self.spec["seed"], self.spec["weights"][name])
        return super().tensors(name)


class RecordedPack(Pack):
    """A pack that was recorded on a user's model. It holds only cases: every file is that model's."""

    _keys = ("family", "model", "cases")

    def __init__(self, root: Path, label: str, resolve: Callable[[str], Checkpoint]) -> None:
        super().__init__(root, label)
        name, remedy = self.spec["model"], f'Correct "model" in {root / "pack.json"}.'
        if not isinstance(name, str) or Path(name, "pack.json").is_file():
            raise JaxAudioError(f"A pack must name a checkpoint, and not {name!r:.80}. {remedy}")
        try:
            self._source = resolve(name)
        except JaxAudioError as error:
            raise JaxAudioError(f"{label} was recorded on {name}, which cannot be opened. {error} {remedy}") from error
        self.variant, self.is_noise = self._source.variant, self._source.is_noise

    @property
    def origin(self) -> Checkpoint:
        return self._source

    def find(self, name: str) -> Path | None:
        return self._source.find(name)

    def is_local(self, name: str) -> bool:
        return self._source.is_local(name)

    def listing(self, pattern: str) -> list[str]:
        return self._source.listing(pattern)

    def tensors(self, name: str) -> TensorFile:
        return self._source.tensors(name)


def read_pack(root: Path, label: str, resolve: Callable[[str], Checkpoint]) -> Pack:
    """A pack of any version. `resolve` finds a model by its name."""
    spec = read_json(root / "pack.json")
    version = spec.get("version", 1) if isinstance(spec, dict) else 1
    if version not in (1, PACK_VERSION):
        raise JaxAudioError(f"{root} has pack version {version!r:.20}; this release reads 1 and 2. Upgrade jaxaudio.")
    return Pack(root, label) if version == 1 else RecordedPack(root, label, resolve)
