"""How a batch job stands."""

from dataclasses import dataclass, field

ERRORS_KEPT = 100


@dataclass
class Summary:
    """Once the job has ended, `rows` is `made` + `skipped` + `failed`. A dry run fills in only rows and failures."""

    rows: int = 0
    made: int = 0
    skipped: int = 0  # an earlier run had made them
    failed: int = 0
    truncated: int = 0  # of those made
    audio_seconds: float = 0.0
    wall_seconds: float = 0.0
    padding: dict[str, float] = field(default_factory=dict)  # by stage, the share of its compute
    workers: dict[str, int] = field(default_factory=dict)  # how many rows each has made
    errors: list[str] = field(default_factory=list)  # the first hundred; the results file has them all
    results: str | None = None  # that file's path
    is_noise: bool = False  # the model has random weights
    warned: int = 0  # of those made, how many have a `warning` in their records

    def count_failure(self, error: str) -> None:
        self.failed += 1
        if len(self.errors) < ERRORS_KEPT:
            self.errors.append(error)
