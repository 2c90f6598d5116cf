"""Starting JAX, its process-wide settings, and what each kind of card is asked to run."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.models.registry import open_model
from jaxaudio.nn.ranges import KeyRanges, attend_ranges
from jaxaudio.nn.target import target
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.devices import kernels_available
from tests.runtime.support import programs_for

LAUNCH = "jaxaudio.nn.kernels.launch"


def _card(capability, runtime="cuda 13000"):
    client = SimpleNamespace(platform_version=f"PJRT C API\n{runtime}")
    kind = "NVIDIA card" if "cuda" in runtime else "AMD card"
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability, client=client)


def _python(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment = {**inherited, "JAX_PLATFORMS": "cpu", **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_a_platform_that_cannot_start_is_one_error_with_its_remedy():
    command = "from jaxaudio.cli import run; run()"
    result = _python("-c", command, "info", "--device", "gpu", JAX_PLATFORMS="absent,cpu")
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert "'absent'" in result.stderr
    assert "JAX_PLATFORMS=cpu" in result.stderr


@pytest.mark.parametrize("name", [None, "tpu"])
@pytest.mark.parametrize("failure", [RuntimeError("Unable to initialize backend 'tpu'"), AssertionError()])
def test_jax_is_not_asked_again_after_it_failed_to_start(name, failure, monkeypatch):
    calls = []

    def local_devices(**options):
        calls.append(options)
        raise failure

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with pytest.raises(JaxAudioError, match=f"{failure}.*JAX_PLATFORMS=cpu"):
        open_model("starter", device=name)
    assert len(calls) == 1


def test_kernels_follow_what_can_be_imported_and_say_when_they_are_off(monkeypatch):
    monkeypatch.delenv("JAXAUDIO_KERNELS", raising=False)
    monkeypatch.setitem(sys.modules, LAUNCH, None)
    with pytest.warns(JaxAudioWarning, match="kernels are off.*Mosaic GPU"):
        assert not kernels_available(_card("9.0"))
    monkeypatch.setitem(sys.modules, LAUNCH, SimpleNamespace(check_support=lambda: 1 / 0))
    with pytest.warns(JaxAudioWarning, match="kernels are off.*division by zero"):
        assert not kernels_available(_card("9.0"))
    monkeypatch.setitem(sys.modules, LAUNCH, SimpleNamespace(check_support=lambda: None))
    monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))
    assert kernels_available(_card("9.0"))
    for capability in ("8.0", "12.0"):
        with pytest.warns(JaxAudioWarning, match="kernels are off.*Hopper"):
            assert not kernels_available(_card(capability))


@pytest.mark.filterwarnings("error::jaxaudio.JaxAudioWarning")
def test_kernels_are_off_in_silence_on_the_cpu_or_on_request(monkeypatch):
    assert not kernels_available(jax.devices("cpu")[0])
    monkeypatch.setenv("JAXAUDIO_KERNELS", "0")
    assert not kernels_available(_card("7.5"))
    assert not kernels_available(_card("9.0"))


@pytest.mark.parametrize("even", ["whole", "masked"])
@pytest.mark.parametrize(
    ("card", "expected"), [(_card("8.0"), ["cudnn"]), (_card("7.5"), []), (_card("gfx942", "rocm 60400"), [])]
)
def test_only_cards_that_have_it_are_asked_for_cudnn_attention(card, expected, even, monkeypatch):
    asked = []

    def attention(queries, *arguments, implementation, **options):
        asked.append(implementation)
        return queries

    monkeypatch.setenv("JAXAUDIO_KERNELS", "0")
    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    x = jax.ShapeDtypeStruct((8, 2, 64), jnp.bfloat16)
    ranges = KeyRanges.of(jnp.zeros(8, int), jnp.full(8, 8), 1, even)
    programs_for(Backend.of(card)).shapes_of(lambda x: attend_ranges(x, x, x, ranges), x)
    assert asked == expected


def test_the_memory_plan_counts_the_scores_on_a_card_without_cudnn_attention(monkeypatch):
    monkeypatch.setenv("JAXAUDIO_KERNELS", "0")
    model = open_model("synthetic:cosyvoice3", weights="bf16", device="cpu")
    monkeypatch.setattr(type(model.loader), "part_shapes", {})
    needs = []
    for capability in ("8.0", "7.5"):
        model.backend = Backend.of(_card(capability))
        needs.append(model.memory_plan(1).stages["flow"])
    assert needs[0] < needs[1]


def test_a_model_with_no_device_lowers_its_programs_and_refuses_to_run_them():
    model = open_model("starter", device=Backend.of(None, "tpu"))
    task = model.recipe.decoder.mover.blank.task(rows=1, capacity=8)
    assert "@main" in task.lower().as_text()
    for run in (task, model.warm_up, lambda: task.program(**task.static)):
        with pytest.raises(JaxAudioError, match="no device"):
            run()
    assert not model.programs.weights.on_device


@pytest.mark.parametrize("device", [jax.devices(), jax.make_mesh((1,), ("x",))], ids=["list", "mesh"])
def test_several_devices_are_refused_with_the_remedy(device):
    with pytest.raises(JaxAudioError, match=r"one device.*run_batch"):
        open_model("starter", device=device)


@pytest.mark.parametrize(("status", "enabled", "has_pipe"), [(0, 1, False), (1, 0, True), (0, 0, True), (1, 0, False)])
def test_under_mps_no_kernel_waits_for_its_whole_grid(status, enabled, has_pipe, monkeypatch, tmp_path, recwarn):
    def attribute(result, *_):
        result._obj.value = enabled
        return status

    monkeypatch.setattr("ctypes.CDLL", lambda name: SimpleNamespace(cuDeviceGetAttribute=attribute))
    monkeypatch.setattr("jaxaudio.runtime.backend.kernels_available", lambda device: True)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    (tmp_path / ("control" if has_pipe else "log")).touch()
    is_shared = has_pipe if status else enabled
    backend = Backend.of(SimpleNamespace(platform="gpu", core_count=132, compute_capability="9.0"))
    assert (backend.kernels, backend.multiprocessors) == ("compiled", 0 if is_shared else 132)
    assert ["MPS" in str(each.message) for each in recwarn] == [True] * is_shared


def test_a_kernel_that_does_not_compile_gives_way_to_xla_with_one_warning():
    def doubled(x):
        if target().kernels:
            raise RuntimeError("ptxas gave up")
        return 2 * x

    programs = programs_for(Backend(jax.devices()[0], "gpu", "compiled"))
    with pytest.raises(ZeroDivisionError):  # which is no fault of a kernel's
        programs.add("broken", lambda x: 1 / 0)(np.ones(1, np.float32))
    with pytest.warns(JaxAudioWarning, match=r"did not compile.*ptxas gave up") as caught:
        assert [programs.add("doubled", doubled)(np.ones(size, np.float32)).sum() for size in (1, 2)] == [2, 4]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "card", "weights", "expected"),
    [
        ("pocket-tts", _card("7.5"), None, "f16"),
        ("cosyvoice3", _card("7.0"), None, "bf16"),
        ("yue2", _card("7.5"), None, "bf16"),
        ("pocket-tts", _card("7.5"), "bf16", "bf16"),
        ("pocket-tts", _card("8.0"), None, "bf16"),
        ("pocket-tts", _card("gfx942", "rocm 60400"), None, "bf16"),
    ],
)
def test_pocket_tts_is_float16_by_default_on_a_card_without_bfloat16(name, card, weights, expected, monkeypatch):
    monkeypatch.setenv("JAXAUDIO_KERNELS", "0")
    assert open_model(f"synthetic:{name}", device=Backend.of(card), weights=weights, memory="16GiB").weights == expected
