"""The NPU's budget and core mask: from an argument, else jaxaudio's variable, else audio.cpp's."""

import os
import re

from jaxaudio.errors import JaxAudioError, check_number

MIB = 1 << 20
DEFAULT_BUDGET_MIB = 3900  # the driver's address space has 32 bits: 3,744 MiB of engines load, and 4,041 do not
ANY_ONE_CORE = 0
THREE_CORES = 7


def _setting(name: str, given: int | None, variable: str, high: int) -> int | None:
    if given is not None:
        check_number(name, given, 0, high, whole=True)
        return given
    for key in (f"JAXAUDIO_RKNN_{variable}", f"AUDIOCPP_RKNN_{variable}"):
        if text := os.environ.get(key, "").strip().lower():
            if not re.fullmatch(r"[0-9]{1,9}|0x[0-9a-f]{1,8}", text):
                raise JaxAudioError(f"{key} must be a whole number from 0 to {high}, not {text!r:.60}.")
            return _setting(key, int(text, 16 if "x" in text else 10), variable, high)
    return None


def budget_mib(given: int | None = None) -> int:
    """0 turns accounting off."""
    chosen = _setting("The NPU budget in MiB", given, "APERTURE_MIB", 1 << 20)
    return DEFAULT_BUDGET_MIB if chosen is None else chosen


def core_mask(given: int | None = None) -> int | None:
    return _setting("The NPU core mask", given, "CORE_MASK", 0xFFFF)
