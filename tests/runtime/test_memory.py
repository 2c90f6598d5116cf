"""What is free on the CPU, in and out of containers."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxaudio.runtime.memory import free_memory

MIB = 2**20


def _v1(folder, limit, usage):
    counts = f"active_file 1\ntotal_active_file {MIB}\ntotal_inactive_file {MIB}"
    return {
        f"sys/fs/cgroup/memory/{folder}/memory.limit_in_bytes": limit,
        f"sys/fs/cgroup/memory/{folder}/memory.usage_in_bytes": usage,
        f"sys/fs/cgroup/memory/{folder}/memory.stat": counts,
    }


def _v2(folder, limit, usage):
    return {
        f"sys/fs/cgroup/{folder}/memory.max": limit,
        f"sys/fs/cgroup/{folder}/memory.current": usage,
        f"sys/fs/cgroup/{folder}/memory.stat": f"anon 5\nactive_file {MIB}\ninactive_file {MIB}",
    }


@pytest.fixture
def free_with(tmp_path, monkeypatch):
    """Free memory, with these files in place of the kernel's."""
    read_text = Path.read_text

    def redirected(path, *arguments, **options):
        is_replaced = str(path).startswith(("/proc/self/cgroup", "/sys/fs/cgroup"))
        return read_text(tmp_path / path.relative_to("/") if is_replaced else path, *arguments, **options)

    def free(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return free_memory(jax.devices("cpu")[0])

    monkeypatch.setattr(Path, "read_text", redirected)
    return free


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", _v2(".", 30 * MIB, 12 * MIB)),
        ("0::/job/step", _v2("job", 30 * MIB, 12 * MIB) | _v2("job/step", "max", MIB)),
        ("5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/", _v1(".", 30 * MIB, 12 * MIB)),
        ("4:memory:/job/step", _v1("job", 90 * MIB, 12 * MIB) | _v1("job/step", 30 * MIB, 12 * MIB)),
    ],
    ids=["v2 container", "v2 parent", "v1 container", "v1 nested"],
)
def test_the_tightest_limit_counts_and_cached_files_are_free(free_with, membership, files):
    assert free_with({"proc/self/cgroup": membership, **files}) == 20 * MIB


@pytest.mark.parametrize("files", [{}, {"proc/self/cgroup": "4:memory:/", **_v1(".", 2**63 - 4096, MIB)}])
def test_without_a_limit_the_machines_memory_counts(free_with, files):
    assert 100 * MIB < free_with(files) < 2**50


def test_jaxaudio_imports_without_the_modules_that_windows_lacks():
    # Refused to jaxaudio alone: libraries choose by platform, and rightly take them here.
    script = """
import builtins
real = builtins.__import__
def without_unix(name, scope=None, *arguments, **options):
    if name in ("fcntl", "resource") and (scope or {}).get("__name__", "").startswith("jaxaudio"):
        raise ModuleNotFoundError(name)
    return real(name, scope, *arguments, **options)
builtins.__import__ = without_unix
import jaxaudio, jaxaudio.cli
jaxaudio.run_batch
"""
    subprocess.run([sys.executable, "-c", script], check=True)
