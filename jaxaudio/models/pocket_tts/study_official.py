"""Speech from the official `pocket-tts` package with the same checkpoint, and what went into each frame of it."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import yaml

from jaxaudio.audio.sound import Audio
from jaxaudio.files import read_text
from jaxaudio.models.forcing import Pairs, Take, Unavailable
from jaxaudio.models.pocket_tts.model import PocketTTS
from jaxaudio.weights.checkpoint import Synthetic


def _config(model: PocketTTS, package: Any, folder: Path) -> Path:
    """For a published model it is the package's own config, so that a mistake in our catalogue shows too."""
    checkpoint, (weight_file,) = model.checkpoint, model.contents()[1]
    own = [checkpoint.file(name) for name in model.layout.config_files if name.lower().endswith((".yaml", ".yml"))]
    source = own[0] if own else Path(package.__file__).parent / "config" / f"{checkpoint.variant or 'english'}.yaml"
    if not source.is_file():
        raise Unavailable(f"this release of the pocket-tts package has no config {source.stem}")
    weights = checkpoint.find(weight_file)
    if weights is None:  # a pack or a conversion
        tensors, weights = checkpoint.tensors(weight_file), folder / "model.safetensors"
        values = {name: np.ascontiguousarray(tensors.read(name), np.float32) for name in tensors.shapes}
        safetensors.numpy.save_file(values, weights)
    config = yaml.safe_load(read_text(source)) | {"weights_path": str(weights)}
    config.pop("weights_path_without_voice_cloning", None)
    tokenizer = checkpoint.file(model.config.flow_lm.lookup_table.tokenizer_path)
    config["flow_lm"]["lookup_table"]["tokenizer_path"] = str(tokenizer)
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return folder / "config.yaml"


def _voice_file(model: PocketTTS, folder: Path) -> Path:
    name = model.layout.voices[model.voice_names()[0]]
    path = folder / "voice.safetensors"  # the package goes by the ending, which a file in the hub's cache may lack
    if ".safetensors" in name:
        path.write_bytes(model.checkpoint.file(name).read_bytes())
    else:
        model.voice().save(path)
    return path


def _calls_of(module: Any) -> list[tuple[Any, Any]]:
    """A list that gains the arguments and the result of each call."""
    calls: list[tuple[Any, Any]] = []
    module.register_forward_hook(lambda _, arguments, result: calls.append((arguments, result)))
    return calls


def official_take(model: PocketTTS, text: str, seed: int) -> tuple[Take, Pairs]:
    """The package's take of a text of one chunk, and its tokens and cloned voice beside ours."""
    if isinstance(model.checkpoint, Synthetic):
        raise Unavailable("a synthetic model has no files for the pocket-tts package to read")
    if importlib.util.find_spec("pocket_tts") is None:
        raise Unavailable("it needs `pip install pocket-tts`")
    package, torch = importlib.import_module("pocket_tts"), importlib.import_module("torch")
    with tempfile.TemporaryDirectory() as name, torch.random.fork_rng([]):
        folder = Path(name)
        official = package.TTSModel.load_model(config=_config(model, package, folder), sampler_decode_steps=1)
        state, network = official.get_state_for_audio_prompt(_voice_file(model, folder)), official.flow_lm
        texts, heads, ends, frames = map(_calls_of, (network.conditioner, network.flow_net, network.out_eos, network))
        torch.manual_seed(seed)
        audio = official.generate_audio(state, text)
        spoken = slice(1, 1 + len(audio) // model.config.mimi.frame_samples)  # the first call reads the text
        tokens = texts[0][0][0].numpy()[0]
        latents = np.concatenate([result[0].numpy() for _, result in frames[spoken]])
        take = {
            "voice": model.voice(),
            "tokens": tokens,
            "steps": 1,
            "noise": np.concatenate([arguments[-1].numpy() for arguments, _ in heads[spoken]]),
            "forced": latents,
            "latents": latents,
            "eos_logit": np.array([result.item() for _, result in ends[spoken]]),
            "audio": audio.numpy(),
        }
        pairs = {"tokens": (tokens, np.array(model.chunker.chunks(text, None, "upstream")[0].tokens))}
        if model._has_encoder(model.contents()[1][0]):  # the open weights have none
            ours = model.read_voice(Audio(take["audio"], model.sample_rate))
            package.export_model_state(official.get_state_for_audio_prompt(audio[None]), folder / "clone.safetensors")
            pairs["cloned voice"] = model.read_voice(folder / "clone.safetensors").cache, ours.cache
    return take, pairs
