"""The published checkpoint: its names, its files, and how their tensors are read."""

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.config import CONFIG_FILE
from jaxaudio.weights.checkpoint import Checkpoint, Hub, Synthetic
from jaxaudio.weights.loading import Survey, Weights, check_tensors, file_weights
from jaxaudio.weights.tensors import TensorFile

NAMES = ["cosyvoice3", "cosyvoice3:rl"]
REPOSITORY = "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
REVISION = "29e01c4e8d000f4bcd70751be16fa94bf3d85a18"
FLOW_FILE, HIFT_FILE = "flow.pt", "hift.pt"
TOKENIZER_GRAPH, SPEAKER_GRAPH = "speech_tokenizer_v3.onnx", "campplus.onnx"
SPEAKERS_FILE = "spk2info.pt"
# By variant, which for a model given as a path to one of its files is that file's name.
_LM_FILES = {None: "llm.pt", CONFIG_FILE: "llm.pt", "llm.pt": "llm.pt", "rl": "llm.rl.pt", "llm.rl.pt": "llm.rl.pt"}


def published(name: str) -> Checkpoint | None:
    base, _, variant = name.partition(":")
    if base not in (NAMES[0], REPOSITORY):
        return None
    checkpoint = Hub(name, REPOSITORY, REVISION, variant or None)
    lm_file(checkpoint)
    return checkpoint


def lm_file(checkpoint: Checkpoint) -> str:
    if checkpoint.variant not in _LM_FILES:
        raise JaxAudioError(f"CosyVoice3 has no variant {checkpoint.variant!r}. Its only one is `rl`.")
    return _LM_FILES[checkpoint.variant]


def has_speakers(checkpoint: Checkpoint) -> bool:
    """Fine-tuned checkpoints bring speakers. The published one is known not to, so the hub is not asked."""
    is_published = isinstance(checkpoint, Hub) and checkpoint.repo == REPOSITORY
    return not is_published and bool(checkpoint.find(SPEAKERS_FILE))


class _OldNames:
    """A vocoder's tensors without a trainer's prefix, and with weight norm's parts under their older names."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._names = {
            name.removeprefix("generator.")
            .replace("parametrizations.weight.original0", "weight_g")
            .replace("parametrizations.weight.original1", "weight_v"): name
            for name in file.shapes
        }
        self.shapes = {old: file.shapes[name] for old, name in self._names.items()}

    def read(self, name: str) -> np.ndarray:
        return self._file.read(self._names[name])


def hift_weights(checkpoint: Checkpoint, wanted: Survey) -> Weights:
    if isinstance(checkpoint, Synthetic):
        return checkpoint.weights(HIFT_FILE, wanted)
    file = _OldNames(checkpoint.tensors(HIFT_FILE))
    check_tensors(wanted.shapes, file, f"{HIFT_FILE} of {checkpoint.label}")
    return file_weights(file)
