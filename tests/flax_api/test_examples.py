"""The programs in examples/, and those on the page about the Flax API, run."""

import json
import runpy

import jax
import numpy as np
import pytest
import soundfile

import jaxaudio
from jaxaudio.models import registry
from jaxaudio.server.model_pool import Served
from tests.models.cosyvoice3.support import random_voice
from tests.server.serving import serving
from tests.support import PACKS, ROOT, assert_equal_to_80_db, examples, run_command

EXAMPLES = ROOT / "examples"
TEXT = "Hum this for me."


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.soak
def test_the_pages_examples_run():
    names = {}
    for example in examples("docs/flax.md", "python"):
        exec(example, names)
    assert soundfile.info("tuned.wav").duration > 0.3


@pytest.mark.soak
def test_the_page_on_numerics_finds_its_fault():
    names = {}
    exec(*examples("docs/numerics.md", "python"), names)
    assert [values["lm.3.attention"][0].shape[0] for values in names["requests"]] == [1, 1]


def test_the_pages_ids_are_those_that_cosyvoice3_reads():
    names, cosy, voice = {"np": np}, registry.open_model(PACKS / "cosyvoice3" / "tiny"), random_voice()
    exec(next(example for example in examples("docs/flax.md", "python") if "cosyvoice_ids" in example), names)
    job = cosy.prepare(jaxaudio.SpeechRequest(TEXT, voice=voice))
    (sequence := job.new_sequence(0, next(job.segments.contents))).resume()
    assert names["cosyvoice_ids"](cosy, voice, TEXT, np.array([7])).tolist() == [*sequence.inputs, ~7]


@pytest.mark.soak
def test_the_users_sampler_speaks_as_generate_does(starter):
    example = runpy.run_path(str(EXAMPLES / "sample.py"))
    assert 1.5 < soundfile.info("sampled.wav").duration < 3.5
    samples, _ = example["speak"](example["nets"], example["prompt"], jax.random.key(0), 0.0, example["MAX_FRAMES"])
    expected = starter.generate(example["TEXT"], temperature=0, force_seconds=0.8).samples
    assert_equal_to_80_db(expected[120:], samples[0, 120 : len(expected)])  # after the fade-in


@pytest.mark.soak
def test_the_ports_fault_is_found():
    example = runpy.run_path(str(EXAMPLES / "check_port.py"))
    assert (example["faulty"].first_divergence, example["repaired"].first_divergence) == ("lm.0.q", None)


@pytest.fixture
def toy(monkeypatch):
    """What the toy hums for TEXT, once it is a folder of jaxaudio.models and has its name among the families."""
    monkeypatch.setattr(jaxaudio.models, "__path__", [*jaxaudio.models.__path__, str(EXAMPLES)])
    monkeypatch.setattr(registry, "FAMILIES", (*registry.FAMILIES, "toy"))
    nets = jaxaudio.load_networks("toy")
    frames = [np.zeros((1, 32), np.float32)]
    for byte in TEXT.encode():
        frames.append(nets.lm(frames[-1], np.array([byte])))
    return np.asarray(nets.codec(np.stack(frames[1:], axis=1)))[0]


def test_the_toy_is_short():
    files = [file for file in (EXAMPLES / "toy").glob("*.py") if file.name != "networks.py"]
    assert sum(len(file.read_text().splitlines()) for file in files) < 200


def test_the_toy_speaks(toy):
    assert run_command("speak", TEXT, "--model", "toy", "-o", "toy.wav") == 0
    np.testing.assert_allclose(soundfile.read("toy.wav")[0], toy, atol=1e-4)
    assert run_command("speak", TEXT, "--model", "toy", "--voice", "toy.wav", "-o", "clone.wav") == 2
    model = registry.open_model("toy").load()
    assert_equal_to_80_db(toy, model.generate_batch(["A.", "A longer one, of more notes." * 10, TEXT])[2].samples)


def test_the_toy_runs_a_batch_job(toy, tmp_path):
    (tmp_path / "lines.txt").write_text(f"One.\n{TEXT}\n")
    assert run_command("batch", "lines.txt", "--model", "toy", "-o", "out") == 0
    np.testing.assert_allclose(soundfile.read("out/2.wav")[0], toy, atol=1e-4)


def test_the_toy_is_served(toy, tmp_path):
    with serving([Served("toy", {})], tmp_path / "data") as client:
        response = client.speak(TEXT)
    assert response.status_code == 200, response.text
    np.testing.assert_allclose(np.frombuffer(response.content, "<i2") / 32768, toy, atol=1e-4)


def test_the_toy_is_benchmarked(toy, tmp_path):
    assert run_command("bench", "--model", "toy", "--batch", "2", "--runs", 1, "--output", "toy.json") == 0
    (result,) = json.loads((tmp_path / "toy.json").read_text())["results"]
    assert result["audio_s"] == pytest.approx(4)
    assert {"decode", "codec"} <= {stage["stage"] for stage in result["stages"]}
