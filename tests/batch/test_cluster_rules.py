"""What a job asks of Ray and of its workers, with a stand-in for Ray."""

import shutil
import sys
import time
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from jaxaudio import JaxAudioError
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch import run_batch
from jaxaudio.batch.workers import cluster
from jaxaudio.batch.workers.device import Setup
from jaxaudio.models.pocket_tts.loader import PocketLoader
from tests.batch.jobs import FEW_RUNGS, TINY, short_rows, write_manifest


class FakeRay:
    """One machine with one core. The first actor runs in this process, and any others wait for good."""

    exceptions = SimpleNamespace(RayError=type("RayError", (Exception,), {}))

    def __init__(self):
        self.asked, self.actors, self.before_start = [], [], lambda: None

    def is_initialized(self):
        return True

    def cluster_resources(self):
        return {"CPU": 1, "memory": 1 << 40}

    def nodes(self):
        return [{"Alive": True, "Resources": self.cluster_resources()}]

    def remote(self, **needs):
        def start(*arguments):
            self.asked.append(needs)
            if self.actors or needs.get("num_gpus"):
                return SimpleNamespace(exchange=SimpleNamespace(remote=lambda rows: None))
            self.before_start()
            self.actors.append(actor := cluster.BatchActor(*arguments))
            return SimpleNamespace(exchange=SimpleNamespace(remote=actor.exchange))

        return lambda _: SimpleNamespace(remote=start)

    def wait(self, calls, timeout):
        time.sleep(0.01)
        return list(filter(None, calls)), []

    def get(self, call):
        return call

    def kill(self, actor):
        pass


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", fake := FakeRay())
    yield fake
    for actor in fake.actors:
        actor._worker and actor._worker.stop()


@pytest.fixture
def run_on_ray(tmp_path, out):
    how = {"ray": "auto", "weights": "f32", "rungs": FEW_RUNGS, "batch_size": 1}

    def run(model=TINY, **more):
        with pytest.warns(match="noise"):
            return run_batch(write_manifest(tmp_path, short_rows(4)), out, model, **how, **more)

    return run


def test_workers_beyond_the_machines_wait_and_hold_up_no_rows(ray, run_on_ray, caplog):
    assert run_on_ray(workers=3).made == 4
    assert len(ray.asked) == 3 and "2 of 3 CPU workers wait" in caplog.text


def test_gpu_workers_can_be_asked_of_a_cluster_that_has_none_yet(ray, tmp_path):
    assignment = cluster.Assignment(TINY, {"device": "gpu"}, Setup(tmp_path, Shaping()), ".")
    with pytest.raises(JaxAudioError, match="--workers"):
        cluster.Cluster(ray, assignment, 0, None, 9, SimpleQueue())
    cluster.Cluster(ray, assignment, 0, 2, 9, reports := SimpleQueue())
    while not reports.empty():
        reports.get().worker.stop()
    assert [needs["num_gpus"] for needs in ray.asked] == [1, 1]


def test_workers_need_a_cluster(run):
    with pytest.raises(JaxAudioError, match="Add --ray"):
        run(short_rows(1), workers=2)


def test_a_worker_whose_checkpoint_differs_refuses(ray, run_on_ray, tmp_path):
    voices = shutil.copytree(TINY, tmp_path / "pack") / "checkpoint" / "embeddings"
    ray.before_start = lambda: shutil.copy(voices / "synthetic_no_pad.safetensors", voices / "synthetic.safetensors")
    with pytest.raises(JaxAudioError, match="are not the job's"):
        run_on_ray(tmp_path / "pack")


def test_a_worker_that_gets_other_weights_from_the_hub_refuses(ray, run_on_ray, monkeypatch):
    contents = PocketLoader.contents
    addresses = ["hf://maker/gated/model.safetensors"]
    monkeypatch.setattr(PocketLoader, "contents", lambda model: (contents(model)[0], addresses[-1:]))
    ray.before_start = lambda: addresses.append("hf://maker/open/model.safetensors")
    with pytest.raises(JaxAudioError, match=r"would use \S+/open/.* the job uses \S+/gated/.* login"):
        run_on_ray()


def test_rays_own_advice_is_passed_on_whole(ray):
    advice = "No token was found. " * 30 + "Copy it to this machine."

    def refuse(*_, **__):
        raise ConnectionError(advice)

    ray.is_initialized, ray.init = lambda: False, refuse
    with pytest.raises(JaxAudioError) as refusal, cluster.connected("auto"):
        pass
    assert str(refusal.value).endswith(advice)
