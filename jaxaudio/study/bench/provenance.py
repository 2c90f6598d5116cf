"""Which code a benchmark ran, when, and under which of XLA's flags."""

import json
import os
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import Distribution, distributions, version
from pathlib import Path

import jaxaudio


def _commit(installed: Distribution | None) -> str | None:
    """Of the clone that is running, with -dirty if it has edits, or else of the git URL that it was installed from."""
    root = Path(jaxaudio.__file__).parent.parent
    with suppress(OSError, subprocess.SubprocessError):
        if (root / ".git").exists():
            command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


def provenance() -> dict[str, str | None]:
    installed = next(iter(distributions(name="jaxaudio")), None)
    return {
        "jax": version("jax"),
        "jaxaudio": installed.version if installed else "not installed",
        "commit": _commit(installed),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }
