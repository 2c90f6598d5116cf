import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_compiler():
    """These tests are of the instruments, and compiling is nearly all that they cost."""
    earlier = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", earlier)
