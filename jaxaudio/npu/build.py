"""Compiling a ladder of engines, checking each in the simulator, and recording it in the manifest."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from jaxaudio.errors import JaxAudioError, check_choice, check_number, warn
from jaxaudio.files import reachable, sha256_of, written_whole
from jaxaudio.npu import compiler, contract
from jaxaudio.npu.folder import engine_name, engine_paths
from jaxaudio.npu.manifest import GRAPH, EngineRecord, Manifest, read_manifest
from jaxaudio.npu.test_inputs import MIN_SNR_DB, Estimator, probes
from jaxaudio.runtime.snr import snr_db

log = logging.getLogger(__name__)


def _manifest_for(folder: Path, rungs: list[int], estimator: Estimator, chip: str) -> Manifest:
    """The folder's own, or a new one. Refuses to mix builds, or to replace an engine that was made elsewhere."""
    identity = estimator.sha256()
    manifest = read_manifest(folder) or Manifest(chip, estimator.checkpoint, identity)
    if (manifest.chip, manifest.estimator_sha256) != (chip, identity):
        raise JaxAudioError(
            f"{folder} holds engines for another chip or other weights ({manifest.chip}, {manifest.checkpoint}). "
            "Choose a new folder."
        )
    for frames, path in engine_paths(folder).items() if folder.exists() else ():
        if frames in rungs and path.name not in manifest.engines:
            raise JaxAudioError(f"{path} is not from `jaxaudio rknn build`. Move it away, or choose a new folder.")
    return manifest


def _is_done(path: Path, record: EngineRecord | None, min_snr_db: float) -> bool:
    if record is None or record.is_outdated or not path.exists():
        return False
    return min(record.snr_db.values()) >= min_snr_db and sha256_of(path) == record.file_sha256


def _set_aside_if_changed(path: Path, record: EngineRecord | None) -> None:
    """A damaged engine cannot be told from another that the user has put in its place."""
    if record is None or not path.exists() or (digest := sha256_of(path)) == record.file_sha256:
        return
    aside = path.with_name(f"{path.name}.{digest[:12]}.changed")
    try:
        path.rename(aside)
    except OSError as error:
        raise JaxAudioError(f"Cannot move {path} aside: {error.strerror}.") from error
    warn(f"{path} had changed since it was built. It is kept as {aside.name}.")


def _checked(engine: compiler.Compiled, frames: int, estimator: Estimator, min_snr_db: float) -> EngineRecord:
    ratios = {}
    for case, inputs in probes(frames, estimator.mel_channels).items():
        reference = estimator.step(*inputs)
        simulated = engine.simulate(contract.engine_inputs(*inputs, rung=frames))
        ratios[case] = round(snr_db(reference, simulated[..., : reference.shape[-1]]), 1)
        if ratios[case] < min_snr_db:
            wide = ", ".join(map(str, estimator.wide_blocks()))
            cause = f"The attention logits of blocks {wide} are so large that float16's rounding changes the result. "
            raise JaxAudioError(
                f"The engine for {frames} frames reaches {ratios[case]} dB against JAX in the simulator ({case}), "
                f"under {min_snr_db:g}, so it was not kept. {cause if wide else ''}"
                "Try another length, or lower --min-snr."
            )
    return EngineRecord(
        inputs={name: list(shape) for name, shape in contract.input_shapes(frames, estimator.mel_channels).items()},
        outputs={name: list(shape) for name, shape in contract.output_shapes(frames, estimator.mel_channels).items()},
        file_bytes=engine.path.stat().st_size,
        file_sha256=sha256_of(engine.path),
        weight_bytes=engine.log.weight_bytes,
        internal_bytes=engine.log.internal_bytes,
        snr_db=ratios,
        cpu_operations=engine.log.cpu_operations,
        build_seconds=round(engine.seconds, 1),
        compiler=compiler.TOOLKIT,
        graph=GRAPH,
    )


def check_request(rungs: Iterable[int], chip: str, min_snr_db: float) -> None:
    """Refuse what can be refused before a model is loaded."""
    check_choice("The chip", chip, compiler.CHIPS)
    check_number("The least SNR", min_snr_db, 0, 200)
    for frames in rungs:
        check_number("A rung", frames, contract.FRAME_MULTIPLE, contract.MAX_FRAMES, whole=True)
    compiler.require_installed()


def build_ladder(
    estimator: Estimator, folder: Path, rungs: Iterable[int], chip: str, min_snr_db: float = MIN_SNR_DB
) -> Manifest:
    """Build the rungs that `folder` does not hold yet, shortest first."""
    rungs, folder = sorted(set(rungs)), reachable(folder)
    check_request(rungs, chip, min_snr_db)
    if uneven := [str(frames) for frames in rungs if frames % contract.FRAME_MULTIPLE]:
        warn(f"At {', '.join(uneven)} frames some reshapes may run on the CPU. Multiples of 8 avoid that.")
    manifest = _manifest_for(folder, rungs, estimator, chip)
    manifest.write(folder)  # finds an unwritable folder before the long wait
    for position, frames in enumerate(rungs, 1):
        path = folder / engine_name(frames)
        if _is_done(path, manifest.engines.get(path.name), min_snr_db):
            log.info("%s is already built", path.name)
            continue
        log.info("Compiling %s for %s (%d of %d)", path.name, chip, position, len(rungs))
        with compiler.compiled(estimator.graph(frames), chip) as engine:
            log.info("Checking %s in the simulator", path.name)
            record = _checked(engine, frames, estimator, min_snr_db)
            _set_aside_if_changed(path, manifest.engines.get(path.name))
            with written_whole(path) as temporary:
                shutil.move(engine.path, temporary)
                manifest = read_manifest(folder) or manifest  # another build may have added a rung meanwhile
                manifest.engines[path.name] = record
                # The record goes first: one without its file is built again, but a file without one looks foreign.
                manifest.write(folder)
    return manifest
