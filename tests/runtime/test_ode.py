from functools import partial

import numpy as np
import pytest

from jaxaudio.runtime.ode import euler_step, midpoint_step

euler = partial(euler_step, lambda x, time: x * time)


@pytest.mark.parametrize(("method", "order"), [(euler, 1), (partial(midpoint_step, euler), 2)])
def test_order_of_convergence(method, order):
    def error(steps):
        x = 1.0
        for index in range(steps):
            x = method(x, index / steps, 1 / steps)
        return abs(x - np.exp(0.5))

    assert np.log2(error(64) / error(128)) == pytest.approx(order, abs=0.05)
