"""Figures in words, for the terminal and the page alike."""

import math
from typing import Any


def decibels(ratio: float) -> str:
    return "exact" if ratio == math.inf else "no match" if ratio == -math.inf else f"{ratio:.1f} dB"


def details(output: dict[str, Any]) -> str:
    if "top1" in output:
        return f"top-1 agreement {output['top1']:.1%}, KL {output['kl']:.1e} nats"
    return f"spectrogram {decibels(output['spectral_snr_db'])}" if "spectral_snr_db" in output else ""


def divergence(found: dict[str, Any] | None) -> str:
    if found is None:
        return "No layer diverges by more than its storage type explains."
    ratio = "is not finite" if found["snr_db"] == -math.inf else f"reaches {decibels(found['snr_db'])}"
    before = "" if found["snr_db_before"] is None else f", after {decibels(found['snr_db_before'])} in the layer before"
    place = found["layer"] + f", in the {found['stage']} stage" * bool(found["stage"])
    return f"The first layer that diverges is {place}: in call {found['call'] + 1} it {ratio}{before}."
