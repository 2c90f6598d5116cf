"""YuE2: style and lyrics to a score, semantic codes, latents and a stereo song."""

from typing import Any


def __getattr__(name: str) -> Any:
    # `import jaxaudio` reaches this package for the request type, and should not pay for the networks.
    if name != "MODEL":
        raise AttributeError(name)
    from jaxaudio.models.yue2.model import YuE2

    return YuE2
