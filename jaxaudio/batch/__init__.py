"""Batch inference: a manifest in, a resumable folder of audio out."""

from jaxaudio.batch.job import run_batch
from jaxaudio.batch.summary import Summary

__all__ = ["Summary", "run_batch"]
