import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxaudio import JaxAudioError
from jaxaudio.models.cosyvoice3.config import Config
from jaxaudio.models.registry import open_model, resolve
from jaxaudio.weights import hub
from tests.models.cosyvoice3.support import FULL, TINY, clip, need_onnxruntime, random_voice
from tests.weights.torch_files import save_like_torch


def tensors_of(model, name):
    file = model.checkpoint.tensors(name)
    return {key: file.read(key) for key in file.shapes}


def assert_same_weights(model, other):
    ours, theirs = (jax.tree.leaves(one.programs.weights.on_device) for one in (model, other))
    assert len(ours) == len(theirs) > 100 and all(map(np.array_equal, ours, theirs))


def assert_same_voice(voice, other):
    assert voice.text == other.text
    assert all(np.array_equal(getattr(voice, name), getattr(other, name)) for name in ("tokens", "mel", "embedding"))


@pytest.fixture(scope="module")
def published(cosy, tmp_path_factory):
    """The tiny pack as a folder in the published layout."""
    folder = shutil.copytree(TINY / "checkpoint", tmp_path_factory.mktemp("published") / "model")
    for name in ("llm.pt", "flow.pt", "hift.pt"):
        save_like_torch(folder / name, tensors_of(cosy, name))
    save_like_torch(folder / "llm.rl.pt", {key: -value for key, value in tensors_of(cosy, "llm.pt").items()})
    return folder


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published, tmp_path / "model")


def speakers(model, voice):
    saved = {
        "prompt_text": np.array([model.tokenizer.encode(voice.text)], np.int32),
        "flow_prompt_speech_token": voice.tokens[None],
        "prompt_speech_feat": voice.mel[None],
        "flow_embedding": voice.embedding[None],
    }
    return {"安娜": saved, "tuned": {"embedding": voice.embedding[None]}}


def test_the_defaults_are_the_published_config():
    assert open_model(FULL).config == Config() != open_model(TINY).config


def test_a_published_folder_and_its_conversion_load_the_packs_weights(cosy, published, tmp_path):
    model = open_model(published, weights="f32").load()
    assert_same_weights(cosy, model)
    model.loader.save(tmp_path / "converted")
    converted = open_model(tmp_path / "converted", weights="f32").load()
    assert_same_weights(cosy, converted)
    need_onnxruntime()
    assert_same_voice(cosy.voice(clip()), converted.voice(clip()))


def test_only_the_files_that_are_needed_are_downloaded(cosy, published, monkeypatch):
    asked = set()

    def fetch(address):
        name, revision = address.removeprefix("hf://FunAudioLLM/Fun-CosyVoice3-0.5B-2512/").split("@")
        assert len(revision) == 40
        asked.add(name)
        return published / name

    monkeypatch.setattr(hub, "fetch", fetch)
    model = open_model("cosyvoice3:rl", weights="f32").load()
    ours, base = (one.programs.weights.get("lm").head.weight.values for one in (model, cosy))
    assert np.array_equal(ours, -base) and model.voice_names() == []
    assert {name for name in asked if name.endswith((".pt", ".onnx"))} == {"llm.rl.pt", "flow.pt", "hift.pt"}
    with pytest.raises(JaxAudioError, match="no variant"):
        resolve("cosyvoice3:big")


def test_the_vocoder_may_have_a_trainers_prefix_and_the_older_names(cosy, folder):
    def old(name):
        return "generator." + name.replace("parametrizations.weight.original0", "weight_g")

    save_like_torch(folder / "hift.pt", {old(key): value for key, value in tensors_of(cosy, "hift.pt").items()})
    assert_same_weights(cosy, open_model(folder, weights="f32").load())


def test_a_renamed_tensor_is_listed(cosy, folder):
    tensors = tensors_of(cosy, "flow.pt")
    tensors["other.weight"] = tensors.pop("input_embedding.weight")
    save_like_torch(folder / "flow.pt", tensors)
    with pytest.raises(JaxAudioError, match=r"(?s)missing.*input_embedding\.weight.*unused.*other\.weight"):
        open_model(folder).load()


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("depth: 2", "depth: -2", "depth must be"),
        ("depth: 2", "depth: [2]", "depth must be"),
        ("depth: 2", "deep: 2", "has no flow.decoder.estimator.depth"),
        ("hop_len: 4", "hop_len: 8", "only 4 is supported"),
        ("[8, 5, 3]", "[8, 5]", "list of 3"),
        ("llm: !new:cosyvoice.llm.llm.CosyVoice3LM", "llm: ]", "cannot be used"),
        ("!apply:random.seed [1986]", "!!python/object/apply:os.getcwd []", "cannot be used"),
    ],
)
def test_a_bad_config_names_its_fault(folder, old, new, message):
    edit(folder / "cosyvoice3.yaml", old, new)
    with pytest.raises(JaxAudioError, match=message):
        open_model(folder)


def test_the_config_is_only_data_however_it_was_saved(cosy, folder):
    edit(folder / "cosyvoice3.yaml", "random.seed [1986]", f"os.mkdir ['{folder / 'ran'}']")
    for path in (folder / "cosyvoice3.yaml", *(folder / "CosyVoice-BlankEN").iterdir()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    model = open_model(folder)
    assert model.config == cosy.config and not (folder / "ran").exists()
    assert model.tokenizer.encode("Hello there.") == cosy.tokenizer.encode("Hello there.")


@pytest.mark.parametrize("name", ["campplus.onnx", "CosyVoice-BlankEN/vocab.json"])
def test_a_file_cut_short_gives_a_clear_error(folder, name):
    if name.endswith(".onnx"):
        need_onnxruntime()
    (folder / name).write_bytes((folder / name).read_bytes()[:500])
    with pytest.raises(JaxAudioError, match=r"complete|damaged"):
        open_model(folder).voice(clip())


def test_a_voice_file_holds_the_voice_and_its_transcript(cosy, tmp_path):
    need_onnxruntime()
    voice = cosy.voice(clip(), '希望你 "well".')
    voice.save(path := tmp_path / "voice.wav")  # it is told by content
    assert_same_voice(voice, cosy.voice(path))
    assert_same_voice(replace(voice, text="Other."), cosy.voice(path.read_bytes(), "Other."))


def test_a_bad_voice_file_is_refused(cosy, tmp_path):
    voice, path = random_voice(), tmp_path / "voice.safetensors"
    for bad in ({"tokens": voice.tokens + 6561}, {"mel": voice.mel[:, :79]}, {"embedding": voice.embedding * np.nan}):
        replace(voice, **bad).save(path)
        with pytest.raises(JaxAudioError, match="Make it again"):
            cosy.voice(path.read_bytes())
    for metadata, message in ((None, "not a CosyVoice3 voice"), ({"jaxaudio_voice": "2"}, "later release")):
        with pytest.raises(JaxAudioError, match=message):
            cosy.voice(safetensors.numpy.save({"tokens": voice.tokens}, metadata))


def test_upstreams_speakers_are_voices(cosy, folder):
    voice = random_voice(text="You are a helpful assistant.<|endofprompt|>你好 there.")
    save_like_torch(path := folder / "spk2info.pt", speakers(cosy, voice))
    assert_same_voice(voice, cosy.voice(f"{path}:安娜"))
    assert cosy.generate("Hi.", voice=f"{path}:tuned", force_seconds=0.2).seconds == 0.2
    for source in (path, f"{path}:nobody"):
        with pytest.raises(JaxAudioError, match="It has: 安娜, tuned"):
            cosy.voice(source)
    model = open_model(folder)
    assert model.voice_names() == ["安娜", "tuned"] and "spk2info.pt" in model.loader.contents()[0]
    assert_same_voice(voice, model.voice("安娜"))


# What DeepSpeed saves beside the weights: a torch.Size, a set, and an optimizer's numbered state.
BESIDE = {"shape": b"ctorch\nSize\nK\x02\x85\x85R", "sparse": b"c__builtin__\nset\n]\x85R", "state": b"}K\x00Ns"}


def assert_reads_the_packs_weights(cosy, model):
    ours, theirs = cosy.loader.reader(), model.loader.reader()
    assert all(np.array_equal(ours(tensor), theirs(tensor)) for tensor in cosy.loader.tensors[::10])


def test_deepspeeds_checkpoint_and_a_vocoder_with_its_discriminator_load(cosy, folder):
    save_like_torch(folder / "llm.pt", {"module": tensors_of(cosy, "llm.pt"), **BESIDE})
    generator = {f"generator.{key}": value for key, value in tensors_of(cosy, "hift.pt").items()}
    save_like_torch(folder / "hift.pt", generator | {"discriminator.mpd.0.bias": np.zeros(3, np.float32)})
    assert_reads_the_packs_weights(cosy, open_model(folder))


def test_a_checkpoint_that_needs_a_trainers_code_is_not_called_damaged(folder):
    save_like_torch(folder / "llm.pt", {"scaler": b"cdeepspeed.runtime\nLossScaler\n)\x81"})
    with pytest.raises(JaxAudioError, match=r"LossScaler.*training checkpoint"):
        open_model(folder).load()


@pytest.mark.parametrize("name", ["llm.pt", "flow.pt", "hift.pt"])
def test_an_epochs_file_takes_the_place_of_the_network_that_it_holds(cosy, folder, name):
    (folder / name).unlink()
    save_like_torch(epoch := folder / "epoch_3_whole.pt", tensors_of(cosy, name) | {"epoch": b"K\x03"})
    assert_reads_the_packs_weights(cosy, open_model(epoch))


def test_an_epochs_file_converts_and_is_explained_when_it_is_alone(cosy, folder, tmp_path):
    epoch = (folder / "llm.pt").rename(folder / "epoch_3_whole.pt")
    open_model(epoch).loader.save(tmp_path / "converted")
    assert open_model(tmp_path / "converted").loader.contents()[1] == ["epoch_3_whole.pt", "flow.pt", "hift.pt"]
    with pytest.raises(JaxAudioError, match=r"copy it into the model's folder"):
        open_model(epoch.rename(tmp_path / epoch.name))


def test_a_speaker_may_be_a_list_of_numbers(cosy, tmp_path):
    embedding, file = random_voice().embedding, tmp_path / "spk2embedding.pt"
    save_like_torch(file, {"anna": embedding.tolist(), "bare": embedding, "tuned": {"embedding": embedding[None]}})
    for name in ("anna", "bare"):
        assert_same_voice(cosy.voice(f"{file}:{name}"), cosy.voice(f"{file}:tuned"))
    save_like_torch(file, {"anna": embedding[1:].tolist()})
    with pytest.raises(JaxAudioError, match="192 numbers"):
        cosy.voice(f"{file}:anna")
