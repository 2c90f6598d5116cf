from collections import Counter
from queue import SimpleQueue
from unittest.mock import Mock

import jax
import pytest

from jaxaudio import JaxAudioError
from jaxaudio.batch import run_batch
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import TakeRules, Takes
from jaxaudio.batch.workers.dispatch import MAX_LOSSES, Dispatcher, Report
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.job import Usage
from tests.batch.jobs import assert_complete, records_in, short_rows, write_manifest


def fail_steps(monkeypatch, fails, message):
    step_stages = Engine._step_stages

    def step_or_fail(engine):
        worked = step_stages(engine)
        if fails(engine):
            raise jax.errors.JaxRuntimeError(message)
        return worked

    monkeypatch.setattr(Engine, "_step_stages", step_or_fail)


def test_out_of_memory_steps_down_a_rung_and_goes_on(tiny, tmp_path, monkeypatch):
    sizes = set()

    def is_too_large(engine):
        sizes.add(engine._batches.top)
        return engine._batches.top > 1

    fail_steps(monkeypatch, is_too_large, "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
    run_batch(write_manifest(tmp_path, short_rows(20)), tmp_path / "out", tiny)
    assert_complete(tmp_path / "out", short_rows(20))
    assert sizes == {2, 1}


def test_a_row_that_breaks_the_engine_fails_alone(tiny, tmp_path, monkeypatch):
    rows = short_rows(9)
    rows[3]["seed"] = 13
    fail_steps(monkeypatch, lambda engine: any(job.request.seed == 13 for job in engine.jobs), "INTERNAL: broken")
    assert run_batch(write_manifest(tmp_path, rows), tmp_path / "out", tiny).made == 8
    assert "broken" in records_in(tmp_path / "out")[3]["error"]


def test_a_broken_device_stops_the_job(tiny, tmp_path, monkeypatch):
    fail_steps(monkeypatch, lambda engine: True, "INTERNAL: broken")
    with pytest.raises(JaxAudioError, match=r"one row after another.*broken"):
        run_batch(write_manifest(tmp_path, short_rows(12)), tmp_path / "out", tiny)


def test_each_voice_is_read_once(tiny, tmp_path, monkeypatch):
    for name in "abc":
        tiny.voice().save(tmp_path / f"{name}.safetensors")
    read, sources = tiny.read_voice, []
    monkeypatch.setattr(tiny, "read_voice", lambda source, text: sources.append(source.stem) or read(source, text))
    rows = [row | {"voice": f"{'abc'[number % 3]}.safetensors"} for number, row in enumerate(short_rows(12))]
    assert run_batch(write_manifest(tmp_path, rows), tmp_path / "out", tiny).made == 12
    assert sorted(sources) == ["a", "b", "c"]


def test_a_recording_is_cloned_once_however_its_path_is_spelt(tiny, tmp_path, monkeypatch):
    (tmp_path / "me.wav").write_bytes(b"a recording")
    (tmp_path / "link.wav").symlink_to("me.wav")
    voice, sources = tiny.voice(), []
    monkeypatch.setattr(tiny, "read_voice", lambda source, text: sources.append(source) or voice)
    names = ["me.wav", "link.wav", f"../{tmp_path.name}/me.wav"]
    rows = [row | {"voice": names[number % 3]} for number, row in enumerate(short_rows(6))]
    assert run_batch(write_manifest(tmp_path, rows), tmp_path / "out", tiny).made == 6
    assert len(sources) == 1


class Mortal:
    """Dies of line 0, and is replaced. It reports its rows all the same, as a worker cut off from the job may."""

    name, depth, usages = "mortal", 1, ()
    is_local = True

    def __init__(self, reports: SimpleQueue):
        self.reports = reports
        reports.put(Report(self))

    def submit(self, rows):
        if rows[0].line == 0:
            Mortal(self.reports)
            self.reports.put(Report(self, failure=JaxAudioError("It died.")))
        self.reports.put(Report(self, [Outcome(row.line) for row in rows]))

    def stop(self):
        pass


def test_a_row_that_kills_every_worker_is_given_up_and_none_is_delivered_twice():
    dispatcher, ended = Dispatcher(Takes(TakeRules(), None)), []
    Mortal(dispatcher.reports)
    dispatcher.hand_out([Row(line, "", "", None, "", "", 1) for line in range(5)], 0)
    while dispatcher.unfinished:
        ended += dispatcher.collect(1)
        dispatcher.hand_out([], 0)
    errors = {row.line: outcome.error for row, outcome in ended}
    assert len(ended) == len(errors) == 5
    assert errors.pop(0).startswith(f"{MAX_LOSSES} workers stopped") and not any(errors.values())


@pytest.mark.parametrize(("is_local", "first_share"), [(True, 4), (False, 8)])
def test_rows_are_kept_for_a_device_that_is_loading_but_not_for_an_actor_without_a_machine(is_local, first_share):
    dispatcher = Dispatcher(Takes(TakeRules(), None))
    early, late = Mock(depth=100), Mock(depth=0, is_local=is_local)
    dispatcher.reports.put(Report(early))
    dispatcher.reports.put(Report(late))
    dispatcher.collect(1)
    dispatcher.hand_out([Row(line, "", "", None, "", "", 1) for line in range(8)], 0)
    assert len(early.submit.call_args.args[0]) == first_share


def test_padding_can_be_read_while_an_engine_reaches_a_new_stage():
    class Growing(Counter):
        def __getitem__(self, stage):
            usage.total["codec"] = 2  # as the engine's thread may do at any moment
            return super().__getitem__(stage)

    dispatcher, usage = Dispatcher(Takes(TakeRules(), None)), Usage()
    usage.count("decode", 3, 4)
    usage.useful = Growing(usage.useful)
    dispatcher.reports.put(Report(Mock(usages=[usage])))
    dispatcher.collect(1)
    assert dispatcher.padding_shares() == {"decode": 0.25}
