"""Running inside someone else's program, whose JAX settings must neither change nor reach our programs."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import jax

from jaxaudio.errors import JaxAudioError

_thread = threading.local()
_first_process = functools.cache(os.getpid)


def refuse_fork() -> None:
    """JAX's threads do not survive a fork, so a child that used its parent's JAX would hang."""
    if _first_process() != os.getpid():
        raise JaxAudioError(
            "This process was forked after a model was loaded, and JAX cannot run in it. "
            'Start workers with multiprocessing.get_context("spawn").'
        )


@contextmanager
def own_settings() -> Iterator[None]:
    """On this thread and for this block: no strict promotion, no transfer guard and no mesh. Also a decorator."""
    refuse_fork()
    if getattr(_thread, "is_inside", False):
        yield
        return
    no_mesh = nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    with no_mesh, jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.transfer_guard("allow"):
        _thread.is_inside = True
        try:
            yield
        finally:
            _thread.is_inside = False
