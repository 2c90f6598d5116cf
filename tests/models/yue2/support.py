import shutil
from base64 import b64encode

import numpy as np
from safetensors.numpy import save_file

from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.weights.checkpoint import Pack
from tests.support import PACKS, assert_equal_to_80_db

TINY = PACKS / "yue2" / "tiny"
RUNGS = "batch=1,2 capacity=128 prefill=64 frames=32 codec_frames=48"
PLANNED = {"cot": "melody", "abc_sampling": {"min_tokens": 5, "max_tokens": 5}}


def short_song(**settings):
    """A request that fits the first rung of every ladder."""
    defaults = {"cot": "off", "cfg_scale": 1, "force_seconds": 0.4, "steps": 2}
    return SongRequest("folk", "[Verse]\nrain on the road", **defaults | settings)


def assert_same_song(reference, song):
    np.testing.assert_array_equal(song.prefix, reference.prefix)
    np.testing.assert_array_equal(song.codes, reference.codes)
    assert_equal_to_80_db(reference.latents, song.latents)
    assert_equal_to_80_db(reference.audio.samples, song.audio.samples)


def published_copy(folder):
    """The tiny pack as upstream would save it: real weight files, and every rank of the vocabulary."""
    shutil.copytree(TINY / "checkpoint", folder, copy_function=shutil.copyfile)
    pack = Pack(TINY, TINY.name)
    for name in pack.spec["weights"]:
        file = pack.tensors(name)
        save_file({key: np.ascontiguousarray(file.read(key)) for key in file.shapes}, folder / name)
    ranks = folder / "YuE2-3B" / "qwen.tiktoken"
    lines = ranks.read_bytes().splitlines()
    lines += [b"%s %d" % (b64encode(b"\xff%d" % rank), rank) for rank in range(len(lines), 151_643)]
    ranks.write_bytes(b"\n".join(lines))
    return folder
