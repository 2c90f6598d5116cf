"""The memory limit that a container, a Slurm job or a systemd unit puts on this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")


class _Version(NamedTuple):
    mount: str
    limit: str
    usage: str
    file_cache: tuple[str, str]  # lines of memory.stat; counted as usage, but given up on demand


_V1 = _Version(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Version("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


def room_under_limits() -> Iterator[int]:
    """Bytes left under each limit, of this process's control group and of those above it."""
    try:
        memberships = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version, group = _V1 if controllers else _V2, PurePosixPath(path.lstrip("/"))
        # A container may be told the host's path, while its own group is mounted at the top.
        for level in (group, *group.parents):
            if (room := _room(_ROOT / version.mount / level, version)) is not None:
                yield room


def _room(folder: Path, version: _Version) -> int | None:
    try:
        limit, usage = (int((folder / name).read_text()) for name in (version.limit, version.usage))
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return None
    try:
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        counts = {}
    return max(0, limit - usage + sum(int(counts.get(name, 0)) for name in version.file_cache))
