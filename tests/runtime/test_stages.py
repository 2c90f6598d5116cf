"""The engine and its later stages, with operations and recipes that are small enough to follow by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.runtime.batching import BatchStage, Op, Urgency
from jaxaudio.runtime.engine import Engine, Recipe
from jaxaudio.runtime.job import Job, Usage
from jaxaudio.runtime.ladder import Ladder, column
from jaxaudio.runtime.stages import SerialStage, result
from tests.runtime.support import programs_for

PROGRAMS = programs_for()
BAD_UNPACK, BAD_DEVICE, BAD_RECIPE, BAD_WORK = -1, -2, -3, -4
EITHER_THREAD = pytest.mark.parametrize("threaded", [False, True])


class Double(Op):
    """Items are numbers, and their key is their hundreds."""

    name, rows, keys = "double", Ladder([1, 4]), (1,)
    program = PROGRAMS.add("double", lambda x: 2 * x)

    def __init__(self):
        self.calls = []

    def key(self, item):
        return 1 + abs(item) // 100

    def length(self, item):
        return 1

    def pack(self, items, rows, key):
        if BAD_DEVICE in items:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        self.calls.append((items, rows))
        return (column(items, rows),)

    def unpack(self, item, row):
        if item == BAD_UNPACK:
            raise ValueError("planted")
        return int(row)


def _append_digits(states, slots, digits):
    numbers = jnp.where(digits == 1, 0, states[0][slots]) * 10 + digits
    return (states[0].at[slots].set(numbers, mode="drop"),), numbers


class Digits(Double):
    """A stream: each item is a digit, and gives the number so far. The digit 1 begins a new number."""

    blank_states = PROGRAMS.add("blank", lambda size: (jnp.zeros(size, jnp.int32),))
    program = PROGRAMS.add("digits", _append_digits)


def drain(stage):
    while stage.step():
        pass
    assert not stage.busy


@EITHER_THREAD
def test_a_lanes_items_keep_their_order_and_never_share_a_call(threaded):
    stage, numbers = BatchStage(op := Digits(), 2, Usage(), threaded=threaded), []
    for digits in ([1, 2, 3], [1, 5], [1, 7, 8]):  # one lane more than there are slots
        with stage.lane() as lane:
            numbers.append([stage.submit(digit, lane) for digit in digits])
    drain(stage)
    assert [[each.result() for each in lane] for lane in numbers] == [[1, 12, 123], [1, 15], [1, 17, 178]]
    assert [items for items, _ in op.calls] == [[1, 1], [2, 5], [3, 1], [7], [8]]


@pytest.mark.parametrize(("urgency", "at_once"), [(Urgency.NONE, [4]), (Urgency.SOON, [4, 2])])
def test_lanes_beyond_the_last_full_call_wait_for_company(urgency, at_once):
    stage = BatchStage(op := Digits(), 8, Usage(), patience=1)
    for _ in range(6):
        with stage.lane() as lane:
            stage.submit(1, lane, urgency)
    stage.step(more_coming=True)
    assert [len(items) for items, _ in op.calls] == at_once
    stage.step(more_coming=True)
    assert [len(items) for items, _ in op.calls] == [4, 2]


def test_an_item_waits_for_company_only_as_long_as_the_patience():
    stage = BatchStage(op := Double(), 4, Usage(), patience=2)
    pending = stage.submit(3)
    assert [stage.step(more_coming=True) for _ in range(3)] == [False, False, True]
    assert (pending.result(), op.calls) == (6, [([3], 1)])


@pytest.mark.parametrize(
    ("items", "urgency", "more_coming", "called"),
    [
        ([1, 2, 3, 4, 100], Urgency.NONE, True, [[1, 2, 3, 4]]),
        ([1], Urgency.SOON, True, [[1]]),
        ([1, 100], Urgency.NONE, False, [[1], [100]]),
    ],
    ids=["a full call", "urgent", "nothing more is coming"],
)
def test_what_ends_the_wait_early(items, urgency, more_coming, called):
    stage = BatchStage(op := Double(), 4, Usage(), patience=9)
    for item in items:
        stage.submit(item, urgency=urgency)
    stage.step(more_coming)
    assert [items for items, _ in op.calls] == called


@pytest.mark.parametrize(
    ("count", "min_fill", "rows"), [(2, 0, [4]), (2, 0.75, [1, 1]), (3, 0.75, [4]), (5, 0, [4, 1])]
)
def test_a_call_is_padded_only_if_enough_of_it_is_real(count, min_fill, rows):
    stage = BatchStage(op := Double(), 4, usage := Usage(), min_fill=min_fill)
    pending = [stage.submit(item) for item in range(count)]
    drain(stage)
    assert [each.result() for each in pending] == list(range(0, 2 * count, 2))
    assert [rung for _, rung in op.calls] == rows
    assert (usage.useful["double"], usage.total["double"]) == (count, sum(rows))


class Spanning(Digits):
    """An item is several digits, and takes a row for each."""

    most_rows, rows_of = 2, staticmethod(len)
    program = PROGRAMS.add("slots of rows", lambda states, slots, digits: (states, 10 * slots + digits))

    def key(self, item):
        return 1

    def pack(self, items, rows, key):
        return super().pack([digit for item in items for digit in item], rows, key)

    def unpack(self, item, row):
        return row.tolist()


def test_an_item_of_several_rows_has_one_slot_and_is_never_split():
    stage, pending = BatchStage(op := Spanning(), 4, Usage()), []
    for item in ([1, 2], [3], [4, 5], [6]):
        with stage.lane() as lane:
            pending.append(stage.submit(item, lane))
    drain(stage)
    assert op.calls == [([1, 2, 3], 4), ([4, 5, 6], 4)]
    assert [each.result() for each in pending] == [[31, 32], [23], [14, 15], [6]]


class Request(Job):
    def finish(self):
        return self.value


class Streaming(Recipe):
    def stages(self, batches, usage):
        (stage := BatchStage(Digits(), 1, usage)).drains = False
        return (stage,)

    def run(self, stages, job, digits):
        with stages[0].lane() as lane:
            job.value = yield from result([stages[0].submit(digit, lane) for digit in digits][-1])


def test_cancelling_drops_a_lanes_items_and_frees_its_only_slot():
    engine = Engine(Streaming(), Ladder([1]))
    cancelled, waiting = engine.add(Request([1, 2, 3])), engine.add(Request([1, 9]))
    engine.step()
    engine.cancel(cancelled)
    for _ in range(2):
        engine.step()
    assert waiting.result == 19 and not engine.busy
    assert [items for items, _ in engine.stages[0].op.calls] == [[1], [1], [9]]


class TwoParts(Recipe):
    """Two slices of work with one part of the weights, then two with another."""

    def __init__(self, order):
        self.order, self.slices = order, []

    def stages(self, batches, usage):
        return SerialStage(usage, "a"), SerialStage(usage, "b")

    def _work(self, name):
        self.slices.append(name)
        yield 1, 2
        self.slices.append(name)
        return np.zeros(0)

    def run(self, stages, job, number):
        for stage in stages:
            job.value = yield from result(stage.submit(self._work(f"{stage.part}{number}")))


@pytest.mark.parametrize(
    ("order", "slices"),
    [("first", "a1 a1 a2 a2 b1 b1 b2 b2"), ("last", "a1 a1 b1 b1 a2 a2 b2 b2"), ("all", "a1 a1 b1 a2 b1 a2 b2 b2")],
)
def test_the_order_says_which_part_works(order, slices):
    Engine(recipe := TwoParts(order), Ladder([2])).run([Request(1), Request(2)])
    assert recipe.slices == slices.split()


class Doubling(Recipe):
    def __init__(self, threaded):
        self._threaded = threaded

    def stages(self, batches, usage):
        return SerialStage(usage), BatchStage(Double(), batches.top, usage, patience=9, threaded=self._threaded)

    def _work(self, number):
        yield from ()
        if number == BAD_WORK:
            raise ValueError("planted")

    def run(self, stages, job, number):
        yield from result(stages[0].submit(self._work(number)))
        if number == BAD_RECIPE:
            raise ValueError("planted")
        job.value = yield from result(stages[1].submit(number))


@EITHER_THREAD
@pytest.mark.parametrize("fault", [BAD_RECIPE, BAD_WORK, BAD_UNPACK], ids=["recipe", "work", "unpack"])
def test_a_requests_own_fault_fails_it_alone(fault, threaded):
    engine, jobs = Engine(Doubling(threaded), Ladder([4])), [Request(number) for number in (1, fault, 3)]
    with pytest.raises(ValueError, match="planted"):
        engine.run(jobs)
    assert [job.result for job in jobs] == [2, None, 6]
    assert [bool(job.error) for job in jobs] == [False, True, False]


@EITHER_THREAD
def test_a_fault_of_the_device_fails_every_job_and_the_engine_goes_on(threaded):
    engine, jobs = Engine(Doubling(threaded), Ladder([4])), [Request(number) for number in (1, BAD_DEVICE, 3)]
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        engine.run(jobs)
    assert all(job.done and job.error is caught.value for job in jobs)
    assert engine.run([Request(5)]) == [10]
