"""Writing `torch.save`'s format without PyTorch."""

import struct
import zipfile

import numpy as np

_STORAGES = {"float32": "Float", "int32": "Int"}


def _text(text):
    return b"X" + struct.pack("<I", len(text.encode())) + text.encode()


def _number(value):
    return b"J" + struct.pack("<i", value)


def _tuple(parts):
    return b"(" + b"".join(parts) + b"t"


def tensor_code(key, count, shape, strides, offset=0, kind="Float"):
    storage = _tuple([_text("storage"), f"ctorch\n{kind}Storage\n".encode(), _text(key), _text("cpu"), _number(count)])
    layout = [_number(offset), _tuple(map(_number, shape)), _tuple(map(_number, strides))]
    return b"ctorch._utils\n_rebuild_tensor_v2\n" + _tuple([storage + b"Q", *layout, b"\x89", b"}"]) + b"R"


def dictionary_code(entries):
    return b"}(" + b"".join(_text(name) + code for name, code in entries.items()) + b"u"


def write_archive(target, code, storages, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(target, "w", compression) as archive:
        archive.writestr("archive/data.pkl", code)
        for key, content in storages.items():
            archive.writestr(f"archive/data/{key}", content)


def save_like_torch(path, content):
    """`content` maps names to arrays, to such mappings, to lists of floats, or to pickle code."""
    storages = {}

    def code(value):
        if isinstance(value, dict):
            return dictionary_code({name: code(entry) for name, entry in value.items()})
        if isinstance(value, list):
            return b"](" + b"".join(b"G" + struct.pack(">d", number) for number in value) + b"e"
        if isinstance(value, bytes):
            return value
        key, array = str(len(storages)), np.array(value, order="C")
        storages[key] = array.tobytes()
        strides = [stride // array.itemsize for stride in array.strides]
        return tensor_code(key, array.size, array.shape, strides, kind=_STORAGES[array.dtype.name])

    write_archive(path, b"\x80\x02" + code(content) + b".", storages)
