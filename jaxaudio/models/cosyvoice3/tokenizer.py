"""Qwen2's byte-level BPE, with CosyVoice3's sound tags and pronunciation pieces as added tokens."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_json, read_text
from jaxaudio.models.cosyvoice3.config import QWEN_FOLDER
from jaxaudio.text.qwen import encodable, splitter
from jaxaudio.weights.checkpoint import Checkpoint

FILES = [f"{QWEN_FOLDER}/{name}" for name in ("vocab.json", "merges.txt", "tokenizer_config.json")]
MARKER = "<|endofprompt|>"


class Tokenizer:
    def __init__(self, vocabulary: dict[str, int], merges: list[tuple[str, str]], added: Mapping[str, int]) -> None:
        self._added = dict(added)
        next_id = len({*vocabulary, *added})
        for token in read_json(Path(__file__).with_name("special_tokens.json")):
            if token not in self._added:
                self._added[token] = vocabulary.get(token, next_id)
                next_id += token not in vocabulary
        self.size = 1 + max(*self._added.values(), *vocabulary.values())
        # Splitting by it gives plain text and added tokens in turn.
        self.tags = re.compile(f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True)))})")
        self._bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
        self._bpe.normalizer = normalizers.NFC()
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._bpe.pre_tokenizer = pre_tokenizers.Sequence([splitter(), to_bytes])
        self._bpe.decoder = decoders.ByteLevel()
        # A voice's prompt comes with every request, and a segment is measured before it is encoded.
        self._plain_ids = functools.lru_cache(256)(lambda text: self._bpe.encode(text).ids)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Tokenizer":
        vocabulary, merges, settings = (checkpoint.file(name) for name in FILES)
        try:
            lines = read_text(merges).split("\n")
            pairs = [line.split(" ") for line in lines[lines[0].startswith("#version:") :] if line]
            added = {entry["content"]: int(key) for key, entry in read_json(settings)["added_tokens_decoder"].items()}
            return cls(read_json(vocabulary), [(left, right) for left, right in pairs], added)
        except Exception as error:  # `tokenizers` raises plain exceptions
            raise JaxAudioError(f"The tokenizer files of {checkpoint.label} are damaged: {error!s:.200}") from error

    @classmethod
    def stand_in(cls) -> "Tokenizer":
        """One token for each byte."""
        return cls({byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [], {})

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self.tags.split(encodable(text))):
            ids += [self._added[part]] if index % 2 else self._plain_ids(part)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        names = {value: token for token, value in self._added.items()}
        text, start = "", 0
        for index, token in enumerate(ids):
            if token in names:
                text += self._bpe.decode(ids[start:index]) + names[token]
                start = index + 1
        return text + self._bpe.decode(ids[start:])
