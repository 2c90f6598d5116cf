"""What a loaded model goes through so that its first client waits no longer than its hundredth."""

import gc
import threading

from jaxaudio.models.base import Model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.runtime.job import Job
from jaxaudio.server.worker import Worker

_REHEARSAL_SECONDS = 2.0


def get_ready(model: Model) -> Worker:
    """Returns the worker that serves it. After dropping the model, call `collect_garbage` to free its weights."""
    model.warm_up()
    worker = Worker(model.new_engine())
    try:
        if isinstance(model, SpeechModel) and model.voice_names():
            model.voice(model.voice_names()[0])
        if isinstance(model, SpeechModel) and model.backend.is_accelerator:
            rehearse(model, worker)
    except BaseException:
        worker.stop()
        raise
    collect_garbage()
    return worker


def collect_garbage() -> None:
    """Compiling leaves so many objects that a full collection would pause every stream. Later ones skip them."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def rehearse(model: SpeechModel, worker: Worker) -> None:
    """An accelerator loads a program's kernels on its first run, so fill each batch rung once."""
    for rows in model.ladders["batch"].ending_at(model.batch_size):
        requests = [model.workload(seed, _REHEARSAL_SECONDS) for seed in range(rows)]
        # Together, then joining one that runs, then leaving one seat for the last: each seats rows by other programs.
        for first in {rows, 1, max(1, rows - 1)}:
            _run(worker, [model.prepare(request, stream=True) for request in requests], first)
    worker.engine.usage.useful.clear()
    worker.engine.usage.total.clear()


def _run(worker: Worker, jobs: list[Job], first: int) -> None:
    """Start the `first` jobs, and the rest once those have given audio."""
    news = threading.Condition()

    def notify() -> None:
        with news:
            news.notify()

    with news:
        for job in jobs[:first]:
            worker.submit(job, notify)
        news.wait_for(lambda: all(job.pieces or job.done for job in jobs[:first]))
        for job in jobs[first:]:
            worker.submit(job, notify)
        news.wait_for(lambda: all(job.done for job in jobs))
    if error := next((job.error for job in jobs if job.error), None):
        raise error
