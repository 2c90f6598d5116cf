"""The board's side against the real aarch64 rknn-toolkit-lite2, under qemu. `.ci/rknn-tools` installs both."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from jaxaudio.runtime.devices import cache_folder

pytestmark = pytest.mark.rknn
HERE = Path(__file__).parent
SCENARIOS = re.findall(r"^    (\w+),$", (HERE / "on_board.py").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    board, root = cache_folder() / "emulated-board", tmp_path_factory.mktemp("root")
    assert (board / "ready").exists(), "Run .ci/rknn-tools first."
    for folder in ("usr/lib", "proc/device-tree", "dev/dri", "tmp"):
        (root / folder).mkdir(parents=True)
    for folder in ("lib", "usr/lib/aarch64-linux-gnu"):
        (root / folder).symlink_to(board / "root" / folder)
    (root / "proc/device-tree/compatible").write_bytes(b"emulated,board\0rockchip,rk3588\0")
    (root / "dev/dri/renderD129").touch()
    library = root / "usr/lib/librknnrt.so"
    subprocess.run(["aarch64-linux-gnu-gcc", "-shared", "-fPIC", "-o", library, HERE / "stub_runtime.c"], check=True)
    command = ["qemu-aarch64-static", "-L", root, board / "root/usr/bin/python3.11", "-P", HERE / "on_board.py"]
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": board / "packages", "TMPDIR": root / "tmp"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_an_emulated_board(emulated, scenario):
    failure = json.loads(emulated.stdout)[scenario]
    assert failure is None, failure


def test_the_runtimes_own_log_is_not_printed(emulated):
    assert emulated.stderr == ""
