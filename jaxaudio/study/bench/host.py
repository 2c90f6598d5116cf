"""The processor that drives the device. It sets the speed wherever the device waits for Python."""

import os
import platform
import re
from pathlib import Path
from typing import Any


def host() -> dict[str, Any]:
    """Only the cores that this process may use count."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {"cpu": named[1] if named else platform.processor() or platform.machine(), "cores": cores}
