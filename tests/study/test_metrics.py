import math

import numpy as np
import pytest

from jaxaudio.study.numerics.layers import first_divergence, thinned
from jaxaudio.study.numerics.metrics import agreement_db, output_figures


def test_logits_get_agreement_and_divergence():
    reference, result = np.log([[0.6, 0.4], [0.9, 0.1]]), np.log([[0.4, 0.6], [0.9, 0.1]]) + 5
    figures = output_figures("logits", reference, result)
    assert figures["top1"] == 0.5
    assert figures["kl"] == pytest.approx(0.2 * math.log(1.5) / 2)


def test_a_spectrogram_overlooks_phase():
    angles = np.arange(24_000) * 0.1
    figures = output_figures("audio", np.sin(angles), np.cos(angles))
    assert figures["snr_db"] < 0 < 25 < figures["spectral_snr_db"]


@pytest.mark.parametrize(
    ("reference", "result"),
    [([1.0], [1.0, 1.0]), ([10**6, 1], [10**6, 2]), ([1.0], [math.nan]), ([math.inf], [math.inf])],
)
def test_results_that_cannot_be_compared_never_pass(reference, result):
    assert agreement_db(np.array(reference), np.array(result)) == -math.inf


def divergence(storage, **ratios):
    """Of layers whose calls have these SNRs."""
    reference = {name.replace("_", "."): [np.ones(4)] * len(calls) for name, calls in ratios.items()}
    result = {
        name.replace("_", "."): [np.ones(4) + 10 ** (-ratio / 20) for ratio in calls] for name, calls in ratios.items()
    }
    found = first_divergence(reference, result, storage)
    return found and (found["layer"], found["call"])


def test_rounding_is_no_divergence():
    assert divergence("int8", lm_0=[45], lm_1=[38], codec_0=[20]) is None
    assert divergence("f32", lm_0=[140], lm_1=[110]) is None


def test_a_sudden_drop_is_one_even_above_the_floor():
    assert divergence("int8", lm_0=[48], lm_1=[20], lm_2=[19]) == ("lm.1", 0)


def test_an_error_that_creeps_under_the_floor_is_traced_to_its_sharpest_fall():
    assert divergence("bf16", lm_0=[50], lm_1=[28], lm_2=[23], lm_3=[19]) == ("lm.1", 0)
    assert divergence("bf16", lm_0=[50], lm_1=[31], lm_2=[30], lm_3=[17]) == ("lm.3", 0)


def test_a_fault_that_a_solver_feeds_back_is_found_where_it_began():
    assert divergence("f32", dit_0=[130, 20], dit_1=[30, 18]) == ("dit.1", 0)


def test_thinning_keeps_whole_positions_and_any_overflow():
    value = np.ones((1, 4096, 256), np.float32)
    assert thinned(value).shape == (512, 256)
    value[0, 1, 0] = np.inf
    assert not np.isfinite(thinned(value)).all()
