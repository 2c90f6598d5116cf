"""`verify --model`, with no upstream installed, passes sound code and names the stage of each fault planted in it."""

import inspect
import json
import sys
from types import CodeType

import pytest

from jaxaudio.models.cosyvoice3 import decoding as cosy_decoding
from jaxaudio.models.cosyvoice3.networks import DiTBlock, TokenEncoder
from jaxaudio.models.cosyvoice3.solver import Solver
from jaxaudio.models.pocket_tts import decoding as pocket_decoding
from jaxaudio.models.pocket_tts import noise as pocket_noise
from jaxaudio.models.pocket_tts.networks import LanguageModel
from jaxaudio.models.pocket_tts.recipe import Codec
from jaxaudio.models.yue2 import decoding as yue_decoding
from jaxaudio.models.yue2.networks import AcousticStack
from jaxaudio.models.yue2.recipe.acoustic import Acoustic
from jaxaudio.nn import qwen, rope, snake
from jaxaudio.nn.storage import STORAGE_TYPES, Matrix
from tests.support import PACKS, run_command

pytestmark = pytest.mark.full

POCKET, COSY, YUE = "pocket_tts", "cosyvoice3", "yue2"
RUNGS = {  # few, since each is a program to compile
    POCKET: "batch=3 capacity=704 prefill=24 codec_frames=1,4",
    COSY: "batch=3 capacity=512 prefill=64 frames=128,640 stream_frames=128,640 codec_frames=64",
    YUE: "batch=3 capacity=128 prefill=64 frames=32 codec_frames=48",
}
SOUND_TYPES = {POCKET: STORAGE_TYPES, COSY: ("f16", "int8", "int4"), YUE: ("bf16", "int8", "int4")}
STATISTICS = 'self.latent_mean = weights.buffer("emb_mean", latent)\n        self.latent_std ='
SWAPPED = 'self.latent_std = weights.buffer("emb_mean", latent)\n        self.latent_mean ='
PLAIN, WRONG_IF_NARROW = "else (values, None)", 'else (values if storage == "f32" else {}, None)'

# The family, the stage of its pack that has to fail, the function, a piece of its source, and what takes its place.
FAULTS = {
    "statistics swapped in use": (POCKET, "generate", Codec.pack, "* deviation + mean", "* mean + deviation"),
    "statistics swapped in loading": (POCKET, "generate", LanguageModel.__init__, STATISTICS, SWAPPED),
    "RoPE's base ten times too large": (POCKET, "lm", rope.rope_frequencies, "(base **", "((10 * base) **"),
    "the head always takes one step": (POCKET, "head", pocket_decoding.latent_sampler, "if looped:", "if not head:"),
    "temperature as a deviation": (POCKET, "generate", pocket_noise.at_temperature, "math.sqrt(", "("),
    "nothing is banned": (COSY, "sampler", cosy_decoding.without_banned, "extra >= 0", "extra >= 1"),
    "queries loaded as keys": (COSY, "estimator", DiTBlock.__init__, '"qkv"', '"kqv"'),
    "another slope": (COSY, "flow_encoder", TokenEncoder.__call__, "0.01", "0.1"),
    "padding with a real token": (COSY, "flow_encoder", Solver.conditions, "fill=-1", "fill=0"),
    "gate loaded as up": (YUE, "ar", qwen.qwen_block, '"gate_proj", "up_proj"', '"up_proj", "gate_proj"'),
    "snake without its beta": (YUE, "vae_decode", snake._from_logarithms, "exp(beta)", "exp(alpha)"),
    "positions off by one": (YUE, "nar_velocity", AcousticStack.embed, "rows(row)", "rows(row + 1)"),
    "time runs forwards": (YUE, "nar_solve", Acoustic.solve, "1 - index / steps", "index / steps"),
    "repeats are rewarded": (YUE, "sampler", yue_decoding._penalised, "old < 0", "old > 0"),
}
# The family, its stage, the storage type, and the change to `Matrix`.
STORAGE_FAULTS = {
    "int8 scales reversed": (POCKET, "language", "int8", "stored(scale)", "stored(scale[::-1])"),
    "f16 by way of 8 bits": (COSY, "language", "f16", PLAIN, WRONG_IF_NARROW.format("values.astype(jnp.float8_e5m2)")),
    "bf16 rows reversed": (YUE, "acoustic", "bf16", PLAIN, WRONG_IF_NARROW.format("values[::-1]")),
}


def code_within(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def plant(monkeypatch, function, old, new):
    """Changes the function's own code, so every caller gets the fault, however it came by the function."""
    source, module = inspect.getsource(function), inspect.getmodule(function)
    assert source.count(old) == 1
    changed = compile(inspect.getsource(module).replace(source, source.replace(old, new)), module.__file__, "exec")
    (code,) = (code for code in code_within(changed) if code.co_qualname == function.__qualname__)
    monkeypatch.setattr(function, "__code__", code)


@pytest.fixture
def verify(monkeypatch, capsys):
    for package in ("pocket_tts", "cosyvoice", "yue2"):
        monkeypatch.setitem(sys.modules, package, None)

    def run(family, *flags, model=None):
        small = ["--rungs", RUNGS[family], "--seconds", 0.4]
        code = run_command("verify", "--model", model or PACKS / family / "tiny", *small, *flags, "--json")
        output = capsys.readouterr()
        assert code != 2, output.err
        document = json.loads(output.out)
        assert output.err.splitlines()[-1] == document["verdict"]["line"]
        return code, document

    return run


@pytest.mark.parametrize("family", RUNGS)
def test_sound_code_passes_in_each_storage_type(verify, family):
    """The larger packs take minutes, and their families' tests run them whole. Here they run the stages with faults."""
    types, stages = ",".join(SOUND_TYPES[family]), {stage for own, stage, *_ in FAULTS.values() if own == family}
    only = [] if family == POCKET else [f"--only={name}" for name in ("streamed", "precision", *stages)]
    code, document = verify(family, "--weights", types, "--codec-weights", types, *only)
    assert code == 0, document["verdict"]["line"]
    assert [study["weights"] for study in document["precision"]] == list(SOUND_TYPES[family])
    assert "upstream was not run" in document["verdict"]["line"]
    assert stages <= {check["stage"] for check in document["checks"] if check["check"] == "pack"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_stage(verify, monkeypatch, name):
    family, stage, *fault = FAULTS[name]
    plant(monkeypatch, *fault)
    code, document = verify(family, "--only", stage)
    assert (code, document["verdict"]["failed"]) == (1, [f"pack, in {stage}"])


@pytest.mark.parametrize("name", STORAGE_FAULTS)
def test_a_fault_of_storage_falls_through_its_floor(verify, monkeypatch, name):
    family, stage, storage, *fault = STORAGE_FAULTS[name]
    plant(monkeypatch, Matrix.__init__, *fault)
    model = "starter" if storage == "int8" else None  # random rows have nearly equal scales, so a mix-up hardly shows
    code, document = verify(family, "--only=precision", "--weights", storage, "--codec-weights", storage, model=model)
    (failure,) = document["verdict"]["failed"]
    assert code == 1
    assert failure.startswith("precision, in ") and stage in failure
