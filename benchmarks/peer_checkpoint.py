"""A Pocket TTS checkpoint of the published English size, with random weights, that its peers load too."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import yaml

from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.weights.checkpoint import Pack

PACK = Path(__file__).parent.parent / "tests" / "packs" / "pocket_tts" / "full"
FRAMES = 125  # of the voice, and by default of each chunk's speech
LIMIT_FRAMES = 171  # where every program cuts off `TEXT`, which is the only length that `ptts` can be held to
# 35 tokens with the pack's tokenizer.
TEXT = (
    "The ferry left the harbour before the sun was up, and nobody on the deck said a word "
    "about the gulls, the rain, or the wind."
)


def write_checkpoint(folder: Path, frames: int = FRAMES) -> Path:
    """Each chunk's speech is `frames` long. Returns the config's path; `voice.safetensors` lies beside it."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    file = Pack(PACK, PACK.name).tensors("model.safetensors")
    tensors = {name: file.read(name).astype(ml_dtypes.bfloat16) for name in file.shapes}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    shutil.copyfile(PACK / "checkpoint" / "tokenizer.json", folder / "tokenizer.json")

    config = yaml.safe_load((PACK / "checkpoint" / "config.yaml").read_text(encoding="utf-8"))
    config["weights_path"] = str(folder / "model.safetensors")
    config["flow_lm"]["lookup_table"]["tokenizer_path"] = str(folder / "tokenizer.json")
    # Speech "ends" at the first frame allowed, the sixth, so both programs make the same fixed length.
    config["default_eos_threshold"] = -1e9
    config["model_recommended_frames_after_eos"] = frames - 6
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")

    backbone = config["flow_lm"]["transformer"]
    heads = backbone["num_heads"]
    shape = (backbone["num_layers"], 2, FRAMES + 1, heads, backbone["d_model"] // heads)
    PocketVoice(np.random.default_rng(0).standard_normal(shape, np.float32)).save(folder / "voice.safetensors")
    return folder / "config.yaml"


def write_for_ptts(config_path: Path) -> None:
    """The same weights in the layout that `ptts` reads, in the folder `ptts` beside `write_checkpoint`'s config."""
    config, folder = yaml.safe_load(config_path.read_text(encoding="utf-8")), config_path.with_name("ptts")
    folder.mkdir()
    language, mimi = config["flow_lm"], config["mimi"]
    backbone, width = language["transformer"], mimi["seanet"]["dimension"]

    tensors = safetensors.numpy.load_file(config["weights_path"])
    del tensors["flow_lm.bos_before_voice"]
    # It expects an older release's shapes for these two, which serve cloning only.
    tensors["flow_lm.speaker_proj_weight"] = np.zeros((backbone["d_model"], width), ml_dtypes.bfloat16)
    tensors["mimi.downsample.conv.conv.weight"] = np.zeros((width, width, 32), ml_dtypes.bfloat16)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    shutil.copyfile(config_path.with_name("tokenizer.json"), folder / "tokenizer.json")
    voice = np.random.default_rng(0).standard_normal((1, FRAMES + 1, backbone["d_model"]), np.float32)
    safetensors.numpy.save_file({"emb": voice}, folder / "default-voice.safetensors")

    settings = {
        "lsd_decode_steps": 1,
        "eos_threshold": 1e9,  # never crossed, so speech runs to the limit
        "flow_lm": {
            **{key: backbone[key] for key in ("d_model", "num_heads", "num_layers", "max_period")},
            "dim_feedforward": backbone["d_model"] * backbone["hidden_scale"],
            "n_bins": language["lookup_table"]["n_bins"],
            "lut_dim": language["lookup_table"]["dim"],
            "flow_dim": language["flow"]["dim"],
            "flow_depth": language["flow"]["depth"],
            "ldim": mimi["quantizer"]["dimension"],
        },
        "mimi": {
            **{key: mimi[key] for key in ("sample_rate", "frame_rate")},
            **mimi["seanet"],
            **{f"quantizer_{key}": value for key, value in mimi["quantizer"].items()},
            **{f"transformer_{key}": value for key, value in {"max_period": 10000, **mimi["transformer"]}.items()},
        },
    }
    (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8")
