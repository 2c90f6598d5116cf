"""The result of the checks: what agreed with upstream, what only with itself, and what was not checked."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxaudio.study.numerics.checks import SELF_CHECKS, Check
from jaxaudio.study.numerics.precision import END_TO_END, Comparison

GIVEN_PACKS = "packs"  # those that the user names in place of a model
_OF_UPSTREAM = {
    "official": "on these weights",
    "pack": "on the tiny pack's random weights",
    GIVEN_PACKS: "on the weights that each names",
}
_OUTCOMES = {0: "PASSED", 1: "FAILED", 2: "Nothing was checked"}
_HEADINGS = {
    "failed": "Failed",
    "agreed_with_upstream": "Agreed with upstream",
    "agreed_with_public_values": "Agreed with public values",
    "differed_from_public_values": "Differed from public values, which are untried",
    "understood": "Understood by the recogniser",
    "agreed_with_itself": "Agreed only with itself",
    "not_checked": "Not checked",
}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _as_check(comparison: Comparison) -> Check:
    """Its figure is that of the worst output that is held to a threshold, and `details` has every output's."""
    held = [(each["snr_db"], each["min_snr_db"]) for each in comparison.outputs if each["stage"] != END_TO_END]
    snr_db, min_snr_db = min(held, default=(-math.inf, -math.inf))
    return Check(
        "precision",
        comparison.label,
        snr_db,
        min_snr_db,
        stage=_listed(fault.partition(":")[0] for fault in comparison.faults),
        faults=comparison.faults,
        details={"snr_db": {f"{each['stage']} {each['output']}": each["snr_db"] for each in comparison.outputs}},
    )


@dataclass
class Verdict:
    """What `verify` found. It is true if it passed, and `str` gives the command's last line."""

    checks: list[Check] = field(default_factory=list)  # every check, with its `snr_db` and `faults`
    precision: list[Comparison] = field(default_factory=list)  # the details of the checks of storage types
    commands: Mapping[str, str] = field(default_factory=dict)  # the command that runs each available check

    def add(self, result: Check | Comparison) -> None:
        if isinstance(result, Comparison):
            self.precision.append(result)
            result = _as_check(result)
        self.checks.append(result)

    @property
    def counted(self) -> list[Check]:
        return [check for check in self.checks if check.counts]

    @property
    def exit_code(self) -> int:
        """0 if every check passed, 1 if one failed, and 2 if none ran."""
        return 2 if not self.counted else 0 if all(check.passed for check in self.counted) else 1

    @property
    def passed(self) -> bool:
        """Whether at least one check ran, and all of them passed."""
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.passed

    @property
    def failed(self) -> dict[str, str]:
        """The stages that fell short, by check."""
        failures = [check for check in self.checks if not check.passed]
        return {each.check: _listed(c.stage for c in failures if c.check == each.check) for each in failures}

    def _agreed(self, names: Collection[str]) -> dict[str, list[Check]]:
        groups = {name: [check for check in self.counted if check.check == name] for name in names}
        return {name: checks for name, checks in groups.items() if checks and name not in self.failed}

    def _not_checked(self) -> list[str]:
        entries = []
        for name in dict.fromkeys([*(check.check for check in self.checks), *self.commands]):
            own = [check for check in self.checks if check.check == name]
            if own and not (skips := [check for check in own if check.skipped]):
                continue
            entry = name
            if own:
                part = f", in {_listed(check.stage or check.what for check in skips)}" * (len(skips) < len(own))
                entry += f"{part} ({_listed(' '.join(str(check.skipped).split()).rstrip('.') for check in skips)})"
            can_help = name in self.commands and (not own or name in _OF_UPSTREAM)
            entries.append(f"{entry}: `{self.commands[name]}`" if can_help else entry)
        return entries

    def summary(self) -> dict[str, list[str]]:
        def described(name: str, checks: list[Check]) -> str:
            return f"{name} ({' and '.join(check.what for check in checks)})" if name == "precision" else name

        return {
            "failed": [f"{name}, in {stages}" for name, stages in self.failed.items()],
            "agreed_with_upstream": [
                f"{name} ({len(checks)} case{'s' * (len(checks) > 1)} {_OF_UPSTREAM[name]})"
                for name, checks in self._agreed(_OF_UPSTREAM).items()
            ],
            "agreed_with_public_values": [check.what for check in self._agreed(["public"]).get("public", [])],
            "differed_from_public_values": [f"{c.what} ({c.details['source']})" for c in self.checks if c.differs],
            "understood": [f"{check.what} ({check.note})" for check in self._agreed(["listen"]).get("listen", [])],
            "agreed_with_itself": [described(*each) for each in self._agreed(SELF_CHECKS).items()],
            "not_checked": self._not_checked(),
        }

    def __str__(self) -> str:
        is_unconfirmed = self.passed and bool(self.commands) and not self._agreed(["official"])
        outcome = _OUTCOMES[self.exit_code] + ", but upstream was not run on these weights" * is_unconfirmed
        parts = [f"{_HEADINGS[key]}: {'; '.join(entries)}." for key, entries in self.summary().items() if entries]
        return " ".join([f"Verdict: {outcome}.", *parts])

    def to_json(self) -> dict[str, Any]:
        """The line, the exit code, and the checks under each of the line's headings."""
        return {"line": str(self), "exit_code": self.exit_code, **self.summary()}
