"""A song, as far as it has been made, and its folder in upstream's layout, which is written a stage at a time.

Each file appears whole or not at all, and a stage counts as finished once its last file is there. `progress.json` is
our addition: the settings, flags and digests that upstream's files record only when a song is complete.
"""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, json_bytes, read_json, sha256_of, write_bytes, write_json
from jaxaudio.models.yue2.request import CONTEXT, STAGES, SongRequest

PROGRESS = "progress.json"
VERSION = 1
PROTOCOL = "yue2-native-v1"
_FILES = {  # in the order that they are written
    "plan": ("score.abc", "abc_tokens.npy", "prefix.npy", "plan.json", "plan_manifest.json"),
    "semantic": ("semantic.npy",),
    "latents": ("latent.npy",),
    "audio": ("audio.flac", "request.json", "config.json", "result.json"),
}
_ARRAYS = {"semantic.npy": (np.int32, 1), "latent.npy": (np.float32, 2)}  # type and number of axes
_UPSTREAM_KEYS = ("style", "lyrics", "cot", "seed", "abc", "cfg_scale", "id")


@dataclass(frozen=True, eq=False)
class SongResult:
    """A song, as far as it has been made. `abc`, `codes`, `latents` and `audio` are None until their stage has run."""

    request: SongRequest  # with the model's defaults filled in
    abc: str | None = None  # the score's text; there is none with cot="off"
    abc_ids: np.ndarray | None = None
    prefix: np.ndarray | None = None  # the ids that the later stages are conditioned on
    codes: np.ndarray | None = None  # int32 [frames], 25 a second
    latents: np.ndarray | None = None  # float32 [frames, 64]
    audio: Audio | None = None  # stereo
    abc_truncated: bool = False  # `max_tokens` ended the stage, not the model
    semantic_truncated: bool = False
    model: str = ""
    is_noise: bool = False  # it came from random weights
    timing: dict[str, float] = field(default_factory=dict)  # seconds by stage
    given_codes: np.ndarray | None = None  # that the song was continued from; `codes` begins with them

    @property
    def truncated(self) -> bool:
        """Whether `max_tokens` ended the score or the codes."""
        return self.abc_truncated or self.semantic_truncated

    @property
    def stages(self) -> tuple[str, ...]:
        """The finished stages, from "plan", "semantic", "latents" and "audio", in that order."""
        missing = [made is None for made in (self.prefix, self.codes, self.latents, self.audio)]
        return STAGES[: [*missing, True].index(True)]

    @property
    def stages_left(self) -> tuple[str, ...]:
        return STAGES[len(self.stages) : STAGES.index(self.request.stop_after or STAGES[-1]) + 1]

    def save(self, folder: PathLike) -> None:
        """Write the finished stages in upstream's layout, replacing any song that `folder` holds."""
        for stage in self.stages:
            write_stage(self, stage, Path(folder))

    @classmethod
    def load(cls, folder: PathLike) -> "SongResult":
        """Read a plan, a partly made song or a whole one, saved by jaxaudio or by upstream."""
        return cls(**_read(Path(folder)))


def _json_with(path: Path, *keys: str) -> dict[str, Any]:
    """The object in the file if it has these keys, and otherwise an empty one."""
    with suppress(JaxAudioError):
        if os.path.isfile(path) and isinstance(value := read_json(path), dict) and value.keys() >= set(keys):
            return value
    return {}


def _progress(folder: Path) -> dict[str, Any]:
    progress = _json_with(folder / PROGRESS, "version", "request")
    request = progress.get("request")
    return progress if isinstance(request, dict) and request.keys() >= set(_UPSTREAM_KEYS) else {}


def _plan_digests(folder: Path) -> dict[str, Any]:
    return _json_with(folder / "plan_manifest.json", "plan.json", "abc_tokens.npy", "prefix.npy")


def holds_song(folder: Path) -> bool:
    """Told by what the files hold: other programs write files of the same names."""
    return bool(_progress(folder) or _plan_digests(folder))


def own_files(folder: Path) -> list[Path]:
    """The files of the song in `folder` that are still as they were saved. Nothing else there may be removed."""
    progress, plan = _progress(folder), _plan_digests(folder)
    if not (progress or plan):
        return []
    result = _json_with(folder / "result.json", "identity", "artifacts", "audio_seconds")
    digests = dict(plan)
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # a damaged record vouches for nothing
        digests |= {name: record["sha256"] for name, record in result.get("artifacts", {}).items()}
        digests |= progress.get("files", {})
    records = {PROGRESS: progress, "plan_manifest.json": plan, "result.json": result}

    def is_ours(path: Path) -> bool:
        with suppress(OSError, ValueError, EOFError):
            if path.is_symlink() or not path.is_file():
                return False
            if path.name in records:
                return bool(records[path.name])
            if path.name in digests:
                return sha256_of(path) == digests[path.name]
            if path.name in _ARRAYS and "files" not in progress:  # an unfinished song that has no digests of them
                array = np.load(path, mmap_mode="r", allow_pickle=False)
                return isinstance(array, np.ndarray) and (array.dtype, array.ndim) == _ARRAYS[path.name]
        return False

    return list(filter(is_ours, [folder / PROGRESS, *_files_from(STAGES[0], folder)]))


def _files_from(stage: str, folder: Path) -> list[Path]:
    return [folder / name for later in STAGES[STAGES.index(stage) :] for name in _FILES[later]]


def replaced_files(stage: str, folder: Path) -> list[Path]:
    """What saving `stage` would replace or remove. Refused if any of it is not the song's own."""
    paths, ours = list(filter(os.path.lexists, [folder / PROGRESS, *_files_from(stage, folder)])), own_files(folder)
    if other := next((path for path in paths if path not in ours), None):
        raise JaxAudioError(
            f"{other} is not part of a saved song, or has been edited, and would be replaced. "
            "Move it, or use another folder."
        )
    return paths


def _digests(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def _array_bytes(array: Any, dtype: type) -> bytes:
    content = io.BytesIO()
    np.save(content, np.asarray(array, dtype))
    return content.getvalue()


def _upstream_request(song: SongResult) -> dict[str, Any]:
    return {key: getattr(song.request, key) for key in _UPSTREAM_KEYS}


def write_progress(song: SongResult, folder: Path, coming: Mapping[str, bytes] | None = None) -> None:
    """`coming` holds the files that will be written next, so that a kill leaves none that is not known as ours."""
    facts = {name: getattr(song, name) for name in ("semantic_truncated", "model", "is_noise", "timing")}
    if song.given_codes is not None:
        facts["given_codes"] = song.given_codes.tolist()
    request = replace(song.request, stop_after=None).to_json()
    files = {path.name: sha256_of(path) for path in own_files(folder) if path.name != PROGRESS} | _digests(coming or {})
    write_json(folder / PROGRESS, {"version": VERSION, "request": request, **facts, "files": files})


def write_stage(song: SongResult, stage: str, folder: Path) -> None:
    """The folder's files from `stage` on are removed first, so that it never mixes two songs."""
    try:
        for path in reversed(replaced_files(stage, folder)):
            if path.name != PROGRESS:
                path.unlink()
        if stage == "plan":
            contents = _plan_files(song)
        elif stage == "semantic":
            contents = {"semantic.npy": _array_bytes(song.codes, np.int32)}
        elif stage == "latents":
            contents = {"latent.npy": _array_bytes(song.latents, np.float32)}
        else:
            contents = _run_files(song, folder)
    except OSError as error:
        raise JaxAudioError(f"Cannot write to {folder}: {error.strerror}.") from error
    write_progress(song, folder, contents)
    for name, content in contents.items():
        write_bytes(folder / name, content)


def _plan_files(song: SongResult) -> dict[str, bytes]:
    assert song.abc_ids is not None and song.prefix is not None
    files = {} if song.abc is None else {"score.abc": song.abc.encode()}
    files["abc_tokens.npy"] = _array_bytes(song.abc_ids, np.int32)
    files["prefix.npy"] = _array_bytes(song.prefix, np.int32)
    plan = {"request": _upstream_request(song), "timing": {"seconds": song.timing.get("plan", 0.0)}}
    ids = {"prefix": song.prefix.tolist(), "abc_ids": song.abc_ids.tolist()}
    files["plan.json"] = json_bytes({**plan, "truncated": song.abc_truncated, **ids, "abc": song.abc})
    return files | {"plan_manifest.json": json_bytes(_digests(files))}


def _run_files(song: SongResult, folder: Path) -> dict[str, bytes]:
    import soundfile

    assert song.audio is not None
    flac = io.BytesIO()
    soundfile.write(flac, song.audio.samples, song.audio.sample_rate, format="FLAC", subtype="PCM_24")
    request = song.request
    generation: dict[str, Any] = {"abc": request.abc_sampling, "semantic": request.semantic_sampling}
    generation |= {"ode_steps": request.steps, "ode_method": "midpoint", "context": CONTEXT, "version": PROTOCOL}
    config = {"generation": generation, "cot": request.cot, "cfg_scale": request.guidance, "backend": "jaxaudio"}
    files = {
        "audio.flac": flac.getvalue(),
        "request.json": json_bytes(_upstream_request(song)),
        "config.json": json_bytes(config),
    }
    weights = {"model": song.model, "is_noise": song.is_noise}
    identity = json.dumps([_upstream_request(song), config, weights], sort_keys=True)
    seconds = {stage: song.timing.get(stage, 0.0) for stage in STAGES}
    artifacts = {path.name: path.read_bytes() for path in _files_from(STAGES[0], folder) if path.exists()} | files
    digests = _digests(artifacts)
    result = {
        "status": "complete",
        "identity": hashlib.sha256(identity.encode()).hexdigest(),
        "truncated": {"abc": song.abc_truncated, "semantic": song.semantic_truncated},
        "sample_rate": song.audio.sample_rate,
        "audio_seconds": song.audio.seconds,
        "weights": weights,
        "timing": {
            "abc": {"seconds": seconds["plan"]},
            "semantic": {"seconds": seconds["semantic"]},
            "nar_seconds": seconds["latents"],
            "vae_seconds": seconds["audio"],
            "e2e_seconds": sum(seconds.values()),
        },
        "artifacts": {name: {"sha256": digests[name], "bytes": len(artifacts[name])} for name in sorted(artifacts)},
    }
    return files | {"result.json": json_bytes(result)}


def _read(folder: Path) -> dict[str, Any]:
    """The fields of a `SongResult`."""
    if not holds_song(folder):
        raise JaxAudioError(f"{folder} holds no saved song: it has no plan_manifest.json of one.")
    with _damage_reported(folder):
        song = _read_progress(folder) if (folder / PROGRESS).exists() else {}
        if not (folder / "plan_manifest.json").exists():
            return song
        song = _read_plan(folder) | song
        result = read_json(folder / "result.json") if (folder / "result.json").exists() else None
        if result and not (folder / PROGRESS).exists():
            used = read_json(folder / "config.json")["generation"]
            samplings = {"abc_sampling": used["abc"], "semantic_sampling": used["semantic"]}
            song["request"] = replace(song["request"], **samplings, steps=used["ode_steps"])
            song["semantic_truncated"] = bool(result["truncated"]["semantic"])
        for key, name in (("codes", "semantic.npy"), ("latents", "latent.npy"), ("audio", "audio.flac")):
            path = folder / name
            if not path.exists() or (key == "audio" and not result):
                break
            if result and sha256_of(path) != result["artifacts"][name]["sha256"]:
                raise JaxAudioError(f"{path} has changed since it was saved. Delete it to have it made again.")
            song[key] = _read_audio(path, song) if key == "audio" else np.load(path, allow_pickle=False)
        song["semantic_truncated"] = "codes" in song and song.get("semantic_truncated", False)
        return song


@contextmanager
def _damage_reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise JaxAudioError(f"The song in {folder} is damaged ({error!r:.200}). Use another folder.") from error


def _read_progress(folder: Path) -> dict[str, Any]:
    progress = read_json(folder / PROGRESS)
    if progress["version"] != VERSION:
        raise JaxAudioError(f"{folder} has format version {progress['version']}, not {VERSION}. Upgrade jaxaudio.")
    facts = {name: progress[name] for name in ("semantic_truncated", "model", "is_noise", "timing")}
    if "given_codes" in progress:
        facts["given_codes"] = np.array(progress["given_codes"])
    return {"request": SongRequest.from_json(progress["request"], None), **facts}


def _read_plan(folder: Path) -> dict[str, Any]:
    digests, plan = read_json(folder / "plan_manifest.json"), read_json(folder / "plan.json")
    for name in _FILES["plan"][plan["abc"] is None : -1]:
        if sha256_of(folder / name) != digests[name]:
            raise JaxAudioError(
                f"{folder / name} has changed since it was saved. "
                "To use an edited score, give it as --abc (a request's abc) with a new output folder."
            )
    abc_ids, prefix = (np.load(folder / name, allow_pickle=False) for name in ("abc_tokens.npy", "prefix.npy"))
    if (abc_ids.tolist(), prefix.tolist()) != (plan["abc_ids"], plan["prefix"]):
        raise ValueError("plan.json and the arrays hold different ids")
    request = SongRequest.from_json(plan["request"], None)
    ids = {"abc_ids": abc_ids, "prefix": prefix}
    return {"request": request, "abc": plan["abc"], **ids, "abc_truncated": bool(plan["truncated"])}


def _read_audio(path: Path, song: dict[str, Any]) -> Audio:
    import soundfile

    samples, rate = soundfile.read(path, dtype="float32")
    truncated = song["abc_truncated"] or song["semantic_truncated"]
    return Audio(samples, rate, truncated, song["request"].seed, song.get("is_noise", False))
