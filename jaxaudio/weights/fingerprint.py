"""A short name for a network's weights, which depends on their published values and not on how they are stored."""

import hashlib
from collections.abc import Iterable

import jax
import ml_dtypes

from jaxaudio.weights.loading import Published, Read, Tensor

# Voice files hold fingerprints, so a change to the method needs a new version of that format.
_SAMPLED = 4096


def _digest(values: Tensor) -> bytes:
    if isinstance(values, jax.Array):
        return b"synthetic"  # they follow from the tensor's name, and fetching them would slow the load
    sample = values.flat[:: values.size // _SAMPLED | 1]  # an odd step visits every column
    # Rounded, so that a bfloat16 copy of a float32 checkpoint is the same weights.
    return hashlib.sha256(sample.astype(ml_dtypes.bfloat16).astype("<f4").tobytes()).digest()


class Fingerprint:
    """Taken from the tensors as loading reads them, so it reads nothing itself and follows edits."""

    def __init__(self, tensors: Iterable[Published]) -> None:
        self.tensors = sorted(tensors, key=lambda tensor: tensor.name)
        self._digests = dict.fromkeys(self.tensors, b"")

    def watching(self, read: Read) -> Read:
        def watched(tensor: Published) -> Tensor:
            values = read(tensor)
            if tensor in self._digests:
                self._digests[tensor] = _digest(values)
            return values

        return watched

    def of(self, read: Read) -> str | None:
        """The value for the same tensors from another source."""
        other = Fingerprint(self.tensors)
        other._digests = {tensor: _digest(read(tensor)) for tensor in self.tensors}
        return other.value

    @property
    def value(self) -> str | None:
        """The fingerprint, or None until every tensor has been read."""
        digests = list(self._digests.values())
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests and all(digests) else None
