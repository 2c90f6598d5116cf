"""A Pocket TTS checkpoint of the published English size, with random weights, that the official package loads too."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import yaml

from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.weights import synth

PACK = Path(__file__).parent.parent / "tests" / "packs" / "pocket_tts" / "full"
FRAMES = 125  # of the voice, and of each chunk's speech
# 35 tokens with the pack's tokenizer.
TEXT = (
    "The ferry left the harbour before the sun was up, and nobody on the deck said a word "
    "about the gulls, the rain, or the wind."
)


def write_checkpoint(folder: Path) -> Path:
    """Returns the config's path. `voice.safetensors` lies beside it."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: values.astype(ml_dtypes.bfloat16) for name, values in synth.tensors(PACK, "model.safetensors")}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    shutil.copyfile(PACK / "checkpoint" / "tokenizer.json", folder / "tokenizer.json")

    config = yaml.safe_load((PACK / "checkpoint" / "config.yaml").read_text(encoding="utf-8"))
    config["weights_path"] = str(folder / "model.safetensors")
    config["flow_lm"]["lookup_table"]["tokenizer_path"] = str(folder / "tokenizer.json")
    # Speech "ends" at the first frame allowed, the sixth, so both programs make the same fixed length.
    config["default_eos_threshold"] = -1e9
    config["model_recommended_frames_after_eos"] = FRAMES - 6
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")

    backbone = config["flow_lm"]["transformer"]
    heads = backbone["num_heads"]
    shape = (backbone["num_layers"], 2, FRAMES + 1, heads, backbone["d_model"] // heads)
    PocketVoice(np.random.default_rng(0).standard_normal(shape, np.float32)).save(folder / "voice.safetensors")
    return folder / "config.yaml"
