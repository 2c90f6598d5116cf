"""A reference pack written out as an ordinary checkpoint folder."""

import shutil

import ml_dtypes
import safetensors.numpy

from jaxaudio.weights.checkpoint import Pack
from tests.support import PACKS

TINY = PACKS / "pocket_tts" / "tiny"


def pack_tensors(pack):
    file = Pack(pack, pack.name).tensors("model.safetensors")
    return {name: file.read(name).astype(ml_dtypes.bfloat16) for name in file.shapes}


def without_encoder(tensors):
    return {name: values * 0 if name.startswith("mimi.encoder") else values for name, values in tensors.items()}


def write_folder(pack, folder):
    shutil.copytree(pack / "checkpoint", folder)
    safetensors.numpy.save_file(pack_tensors(pack), folder / "model.safetensors")
    return folder
