"""The decode stage, with a decoder whose every output depends on the whole of its row's cache."""

from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError
from jaxaudio.runtime.decoder import Decoder, Sequence
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder, choose_ladders, stacked
from jaxaudio.runtime.rows import RowMover
from tests.runtime.support import programs_for

STEPS = 2


class Summing(Sequence):
    """Appends the sum of its cache, and of its second row's, until it has `count` outputs."""

    def __init__(self, prompt, count, width=1, spare=0):
        super().__init__(len(prompt), count + spare)
        self.prompt, self.count, self.width, self.outputs = prompt, count, width, []

    @property
    def prompts(self):
        return [self] * self.width

    def receive(self, outputs):
        self.outputs += outputs[: self.count - len(self.outputs)].tolist()
        return len(self.outputs) == self.count


def expected(prompt, count, width=1):
    values = list(prompt)
    for _ in range(count):
        values.append((width * sum(values) + 1) % 97)
    return values[len(prompt) :]


def _steps(state, partners):
    cache, lengths, left = state
    outputs = []
    for _ in range(STEPS):
        sums = cache.sum(1)
        outputs.append((sums + jnp.where(partners < 0, 0, sums[partners]) + 1) % 97)
        cache = cache.at[jnp.arange(len(cache)), lengths].add(outputs[-1] * (left > 0), mode="drop")
        lengths, left = lengths + (left > 0), left - 1
    return (cache, lengths, left), jnp.stack(outputs, 1)


class SummingDecoder(Decoder):
    def __init__(self, by_row=False):
        programs = programs_for()
        super().__init__(RowMover(programs, self.blank, Ladder([4, 8, 24]), by_row), Ladder([1, 2]), STEPS)
        self.steps = programs.add("decode", _steps, donate=[0])

    def tasks(self, rows, capacity):
        return ()

    def blank(self, rows, capacity):
        return jnp.zeros((rows, capacity), int), jnp.zeros(rows, int), jnp.zeros(rows, int)

    def prefill(self, owners, rows, capacity):
        counts = stacked([np.array([[len(owner.prompt), owner.count] for owner in owners], np.int32)], 1, rows)[0]
        cache = stacked((np.array(owner.prompt, np.int32) for owner in owners), rows, capacity)
        return jax.device_put((cache, counts[:, 0].copy(), counts[:, 1].copy()))

    def decode(self, state, sequences, rows):
        partners = np.full(rows, -1, np.int32)
        for sequence in sequences:
            if sequence.width == 2:
                partners[sequence.slots] = sequence.slots[::-1]
        return self.steps(state, partners)


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "by_row"])
def decoder(request):
    return SummingDecoder(by_row=request.param)


def _stage(decoder, run_ahead):
    stage = DecodeStage(decoder, Ladder([1, 2, 4]), Usage())
    stage._run_ahead = run_ahead
    return stage


arrivals = st.tuples(
    st.lists(st.integers(0, 96), min_size=1, max_size=7),
    st.integers(1, 12),
    st.integers(1, 2),
    st.integers(0, 4),
    st.integers(0, 3),
    st.sampled_from(["", "keep", "cancel", "urgent"]),
)


@pytest.mark.parametrize("run_ahead", [0, 1])
@given(st.lists(arrivals, min_size=1, max_size=9))
def test_each_sequence_gets_its_own_outputs_whatever_comes_and_goes(decoder, run_ahead, plan):
    stage, finished = _stage(decoder, run_ahead), []
    for prompt, count, width, spare, wait, fate in plan:
        sequence = Summing(prompt, count, width, spare)
        sequence.keeps_state, sequence.is_urgent = fate == "keep", fate == "urgent"
        block = ExitStack()
        block.enter_context(stage.open(sequence))
        for _ in range(wait):
            stage.step()
        block.close() if fate == "cancel" else finished.append((sequence, block))
    for _ in range(100):
        stage.step()
    assert not stage.busy
    for sequence, _ in finished:
        assert sequence.ended
        assert sequence.outputs == expected(sequence.prompt, sequence.count, sequence.width)
        if sequence.keeps_state:
            kept = [*sequence.prompt, *sequence.outputs]
            assert np.asarray(sequence.state[0])[:, : len(kept)].tolist() == [kept]


def test_the_longest_of_those_that_came_together_start_first_but_none_passes_an_earlier_one(decoder):
    stage, blocks, started = DecodeStage(decoder, Ladder([1]), Usage()), ExitStack(), {}
    sequences = [blocks.enter_context(stage.open(Summing([1], count))) for count in (3, 6, 4)]
    stage.step()
    sequences.append(blocks.enter_context(stage.open(Summing([1], 9))))
    while stage.step():
        started |= dict.fromkeys(sequence.count for sequence in sequences if sequence.outputs)
    assert list(started) == [6, 4, 3, 9]


def test_the_state_follows_the_work_up_and_down_the_rungs(decoder):
    stage, shapes = _stage(decoder, 0), []
    blocks = ExitStack()
    for count in (10, 2, 2):
        blocks.enter_context(stage.open(Summing([1], count)))
    while stage.busy:
        stage.step()
        shapes.append((stage.rows, stage.capacity))
    assert shapes == [(4, 4), (1, 8), (1, 8), (1, 24), (1, 24)]


@pytest.mark.parametrize("method", ["resume", "begin", "receive", "is_finished"])
def test_a_sequences_fault_ends_it_and_no_other(decoder, method):
    stage, sound, faulty = _stage(decoder, 1), Summing([1, 2], 6), Summing([3], 2)
    setattr(faulty, method, lambda *_: 1 / 0)
    with stage.open(faulty), stage.open(sound):
        while stage.step():
            pass
    assert sound.ended and sound.outputs == expected([1, 2], 6)
    with pytest.raises(ZeroDivisionError):
        assert faulty.ended


def test_a_sequence_wider_than_the_batch_is_refused(decoder):
    with pytest.raises(JaxAudioError, match="2 rows"):
        ExitStack().enter_context(DecodeStage(decoder, Ladder([1]), Usage()).open(Summing([1], 1, width=2)))


@given(st.sets(st.integers(1, 50), min_size=1), st.integers(1, 300))
def test_a_ladder_gives_the_smallest_rung_and_covers_any_length(rungs, length):
    ladder = Ladder(rungs)
    assert ladder.fit(length) == min(rung for rung in {*rungs, *(max(rungs) << n for n in range(10))} if rung >= length)
    assert sum(count for _, count, _ in ladder.pieces(length)) == length


@pytest.mark.parametrize("text", ["batch", "batch=", "batch=0", "batch=a", "other=1"])
def test_malformed_rungs_are_refused(text):
    with pytest.raises(JaxAudioError, match=r"rung|ladder"):
        choose_ladders({"batch": (1,)}, text)
