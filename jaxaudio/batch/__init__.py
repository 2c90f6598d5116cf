"""Batch inference: a manifest in, a resumable folder of audio out."""

from typing import TYPE_CHECKING

from jaxaudio.lazy import lazy_names

if TYPE_CHECKING:
    from jaxaudio.batch.job import run_batch
    from jaxaudio.batch.summary import Summary
else:
    __getattr__, __dir__ = lazy_names(__name__, {"run_batch": "job", "Summary": "summary"})

__all__ = ["Summary", "run_batch"]
