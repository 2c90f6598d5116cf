"""The record that `rknn build` keeps beside its engines. An engine's own file is opaque."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_json, write_json

MANIFEST = "rknn-manifest.json"
VERSION = 2  # version 1 has no `graph`
GRAPH = 2  # graph 1 lets padding through when attention logits are large, as a trained flow's are


@dataclass(frozen=True)
class EngineRecord:
    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]
    file_bytes: int
    file_sha256: str
    weight_bytes: int
    internal_bytes: int
    snr_db: dict[str, float]  # in the simulator against JAX: "exact" and "padded"
    cpu_operations: dict[str, int]  # counts by kind
    build_seconds: float
    compiler: str
    graph: int = 1

    @property
    def is_outdated(self) -> bool:
        return self.graph < GRAPH

    def __post_init__(self) -> None:
        sizes = self.file_bytes, self.weight_bytes, self.internal_bytes, self.graph
        if not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise ValueError("a size or a version is not a whole number")
        if not all(isinstance(self.snr_db[case], int | float) for case in ("exact", "padded")):
            raise ValueError("an SNR is not a number")


@dataclass(frozen=True)
class Manifest:
    chip: str
    checkpoint: str  # as the user named it
    estimator_sha256: str
    engines: dict[str, EngineRecord] = field(default_factory=dict)  # by file name

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"version": VERSION, **asdict(self)})


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    stored = read_json(path)
    try:
        if (version := stored.pop("version")) not in (1, VERSION):
            raise JaxAudioError(f"{path} has format version {version}; this release reads {VERSION}. Upgrade jaxaudio.")
        engines = {name: EngineRecord(**record) for name, record in stored.pop("engines").items()}
        return Manifest(**stored, engines=engines)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise JaxAudioError(f"{path} is damaged ({error!r:.200}). Copy it again, or build in a new folder.") from error
