"""Running every check that is available for a model."""

import shlex
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from jaxaudio.asr import Transcriber
from jaxaudio.audio.sound import not_finite
from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import PathLike, check_new_folder
from jaxaudio.models.registry import DEFAULT_MODEL, checks_of
from jaxaudio.models.speech import SpeechModel
from jaxaudio.study.common import as_platform
from jaxaudio.study.numerics import evidence
from jaxaudio.study.numerics.checks import SELF_CHECKS, Check, check_against_itself
from jaxaudio.study.numerics.evidence import Outside
from jaxaudio.study.numerics.precision import Comparison
from jaxaudio.study.numerics.subject import SECONDS, Subject
from jaxaudio.study.numerics.verdict import Verdict
from jaxaudio.weights.checkpoint import Synthetic

CHECKS = ("pack", "official", "public", "listen", *SELF_CHECKS)
Results = Iterator[Check | Comparison]


def commands_for(subject: Subject) -> dict[str, str]:
    """The command for each check that this model can be given."""
    model, flags = subject.unloaded, {name: f"--only {name}" for name in CHECKS}
    if isinstance(model.checkpoint, Synthetic):
        del flags["official"]
    elif model.family != "pocket_tts":  # the others have no package to install
        flags["official"] += " --upstream DIR --upstream-python EXE"
    if not evidence.fitting_values(subject):
        del flags["public"]
    if model.is_noise or not isinstance(model, SpeechModel):
        del flags["listen"]
    else:
        flags["listen"] += " --listen openai/whisper-base" + " --voice FILE" * (not model.voice_names())
    platform = f" --as {model.backend.platform}" * (model.backend.platform != model.device.platform)
    command = f"jaxaudio verify --model {shlex.quote(subject.name)}{platform}"
    return {name: f"{command} {own}" for name, own in flags.items()}


def _failing_if_not_finite(name: str, results: Results) -> Results:
    """The engine refuses such values as it would a user's mistake. Here they are a finding."""
    try:
        yield from results
    except JaxAudioError as error:
        if error.args != not_finite().args:
            raise
        yield Check(name, "values", stage="generation", faults=[str(error)])


def check_model(
    subject: Subject, only: Collection[str] | None, outside: Outside, min_snr: float | None = None
) -> Results:
    """The checks and the tiny pack's stages in `only`, or with None all; and whatever `outside` asks for.

    Mistakes are refused at once, and the checks run as their results are read.
    """
    subject.check()
    wanted = (set(CHECKS) - {"listen"} if only is None else set(only)) | outside.asked_for
    stages, known = wanted - set(CHECKS), checks_of(subject.unloaded).PACK_STAGES
    if unknown := stages - known.keys():
        raise JaxAudioError(
            f"--only takes a check ({', '.join(CHECKS)}) or a stage of the tiny pack ({', '.join(known)}), "
            f"not {min(unknown)!r:.60}."
        )
    if "listen" in wanted and outside.listen is None:
        raise JaxAudioError("Listening needs a recogniser, as in --listen openai/whisper-base.")
    if outside.save_pack is not None:
        check_new_folder(outside.save_pack)
    runs: list[Results] = []  # what the user has set up comes first, since a mistake in it ends the run
    if outside.listen is not None:
        runs.append(_failing_if_not_finite("listen", evidence.check_by_listening(subject, outside.listen)))
    if "official" in wanted:
        runs.append(evidence.check_upstream(subject, outside))
    if "pack" in wanted or stages:
        runs.append(evidence.check_tiny_pack(subject, () if "pack" in wanted else stages))
    if "public" in wanted:
        runs.append(evidence.check_public_values(subject))
    if own := [name for name in SELF_CHECKS if name in wanted]:
        runs.append(_failing_if_not_finite(own[0], check_against_itself(subject, own, min_snr)))
    return chain(*runs)


def verify(
    model: PathLike = DEFAULT_MODEL,
    *,
    only: str | Collection[str] = (),
    upstream: PathLike | None = None,
    upstream_python: str | None = None,
    save_pack: PathLike | None = None,
    listen: Transcriber | str | None = None,
    min_snr: float | None = None,
    seconds: float = SECONDS,
    text: str | None = None,
    voice: Any = None,
    voice_text: str | None = None,
    seed: int = 0,
    as_: str | None = None,
    **options: Any,
) -> Verdict:
    """Check a model as `jaxaudio verify --model` does. The keywords are its flags, and `options` are those of `load`.

    `listen` is a Whisper model's name, or any callable from an `Audio` to its words. `as_` is `--as`.
    """
    check_number("min_snr", min_snr)
    settings = {"text": text, "voice": voice, "voice_text": voice_text}
    subject = Subject.of(model, as_platform(options, as_), settings, seed=seed, seconds=seconds)
    chosen = [only] if isinstance(only, str) else only or None
    results = check_model(subject, chosen, Outside(upstream, upstream_python, save_pack, listen), min_snr)
    verdict = Verdict(commands=commands_for(subject))
    for result in results:
        verdict.add(result)
    return verdict
