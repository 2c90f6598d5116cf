"""A voice file names the weights that made it."""

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxaudio
from jaxaudio import Audio, JaxAudioError, JaxAudioWarning, SpeechRequest
from jaxaudio.models.registry import open_model
from jaxaudio.weights.tensors import metadata_of
from tests.audio.recordings import RATE, speech
from tests.models.pocket_tts.folders import TINY, pack_tensors, without_encoder, write_folder
from tests.promises.support import CONVERTED_FROM, STORED
from tests.support import ROOT, run_command

pytestmark = pytest.mark.filterwarnings("error::jaxaudio.JaxAudioWarning")
UPSTREAMS = TINY / "checkpoint" / "embeddings" / "synthetic.safetensors"
RELEASED = STORED / "batch_version_1" / "pocket_tts" / "me.safetensors"
ONE_MATRIX = "flow_lm.transformer.layers.1.linear2.weight"


def loaded(model, **options):
    return open_model(model, **{"weights": "f32", **options}).load()


def with_tensors(folder, tensors):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return loaded(folder)


@pytest.fixture(scope="module")
def cloned(tiny, tmp_path_factory):
    tiny.voice(Audio(speech(0.5), RATE)).save(path := tmp_path_factory.mktemp("voice") / "me.safetensors")
    return path


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    tensors = pack_tensors(TINY)
    tensors[ONE_MATRIX] = tensors[ONE_MATRIX].astype(np.float32) * 1.01
    return with_tensors(write_folder(TINY, tmp_path_factory.mktemp("other") / "model"), tensors)


def test_a_file_has_a_version_and_a_fingerprint_that_later_releases_must_match(cloned):
    assert metadata_of(cloned.read_bytes()) == {"jaxaudio_voice": "1", "weights": "299ef07f78a847fd"}


def test_a_voice_always_saves_as_the_same_bytes(tiny, cloned, tmp_path):
    """A batch tells by the bytes whether its rows must be made again."""
    for _ in range(12):
        tiny.voice(cloned).save(tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == cloned.read_bytes()


def test_other_weights_of_the_same_shape_warn_once(other, cloned):
    with pytest.warns(JaxAudioWarning, match=r"me\.safetensors was made with other weights") as caught:
        for _ in range(2):
            other.prepare(SpeechRequest("Go on.", voice=cloned))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_voice_in_memory_and_a_models_own_voice_name_their_weights_too(tiny, other):
    with pytest.warns(JaxAudioWarning, match="other weights"):
        other.prepare(SpeechRequest("Go on.", voice=tiny.voice()))


def test_saving_again_does_not_rename_the_weights(other, cloned, tmp_path):
    with pytest.warns(JaxAudioWarning, match="other weights"):
        other.voice(cloned.read_bytes()).save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == cloned.read_bytes()


@pytest.mark.parametrize("file", [UPSTREAMS, RELEASED], ids=["upstream", "first release"])
def test_a_file_that_names_no_weights_is_taken_on_trust(other, file, tmp_path):
    other.prepare(SpeechRequest("Go on.", voice=file))
    other.voice(file).save(tmp_path / "copy")
    assert metadata_of((tmp_path / "copy").read_bytes()) == {"jaxaudio_voice": "1"}


@pytest.mark.parametrize("options", [{"weights": "bf16"}, {"weights": "int8"}, {"override": "lm.0=int8"}], ids=str)
def test_storage_does_not_change_the_fingerprint(tiny, cloned, options):
    model = loaded(TINY, **options)
    assert model.voice(cloned).weights == model.loader.fingerprint.value == tiny.loader.fingerprint.value


def test_nor_does_a_conversion_new_or_old(tiny, tmp_path):
    assert run_command("convert", TINY, "-o", tmp_path / "new") == 0
    assert loaded(tmp_path / "new", weights="int8").loader.fingerprint.value == tiny.loader.fingerprint.value
    old, source = (
        loaded(folder).loader.fingerprint.value for folder in (STORED / "converted_version_1", ROOT / CONVERTED_FROM)
    )
    assert old == source is not None


def test_nor_do_wider_tensors_or_the_open_weights(tiny, folder):
    tensors = without_encoder(pack_tensors(TINY))
    wider = {name: values.astype(np.float32) * np.float32(1.0001) for name, values in tensors.items()}
    assert with_tensors(folder, wider).loader.fingerprint.value == tiny.loader.fingerprint.value


def test_the_fingerprint_follows_an_update(cloned):
    model = loaded(TINY)
    voice = model.voice(cloned)
    networks = jaxaudio.load_networks(TINY)
    model.update(jax.tree.map(lambda leaf: np.asarray(leaf) * 1.1, networks.lm.head))
    model.prepare(SpeechRequest("Go on.", voice=voice))
    with pytest.warns(JaxAudioWarning):
        model.update(jax.tree.map(lambda leaf: np.asarray(leaf) * 1.1, networks.lm.backbone))
    with pytest.warns(JaxAudioWarning, match="other weights"):
        model.prepare(SpeechRequest("Go on.", voice=voice))


@pytest.fixture(scope="module")
def tuned():
    networks = jaxaudio.load_networks(TINY)
    networks.lm.backbone = jax.tree.map(lambda leaf: np.asarray(leaf) * 1.1, networks.lm.backbone)
    return networks


def test_a_models_own_voice_warns_under_a_tuned_backbone(tuned):
    with pytest.warns(JaxAudioWarning, match="other weights"):
        open_model(TINY, weights="f32").load(tuned).prepare(SpeechRequest("Go on."))


def test_a_saved_backbone_warns_of_the_old_voice_and_finds_new_ones(tiny, tuned, tmp_path):
    jaxaudio.save_networks(tuned, folder := tmp_path / "tuned")
    model = loaded(folder)
    with pytest.warns(JaxAudioWarning, match="other weights") as caught:
        model.prepare(SpeechRequest("Go on."))
    assert len(caught) == 1 and np.array_equal(model.voice().cache, tiny.voice().cache)
    fresh = model.workloads.voice(0, 0.1).made_with(model.loader.fingerprint.value)
    for name in ("synthetic", "me"):
        fresh.save(folder / "embeddings" / f"{name}.safetensors")
    model = loaded(folder)
    for name in (None, "synthetic", "me"):
        model.prepare(SpeechRequest("Go on.", voice=name))
        assert np.array_equal(model.voice(name).cache, fresh.cache)


def test_a_later_version_is_refused(tiny):
    with pytest.raises(JaxAudioError, match="later release"):
        tiny.voice(safetensors.numpy.save(safetensors.numpy.load_file(UPSTREAMS), {"jaxaudio_voice": "2"}))
