"""Pocket TTS's unigram tokenizer, from either of its two file formats."""

import itertools
import string
from pathlib import Path
from typing import Any, Protocol

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.pocket_tts.config import VocabularyConfig


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def vocab_size(self) -> int: ...


class _JsonTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()


def read_tokenizer(path: Path, config: VocabularyConfig) -> Tokenizer:
    import sentencepiece
    import tokenizers

    tokenizer: Tokenizer
    try:
        if config.tokenizer in ("tokenizers", "json") or config.tokenizer_path.endswith(".json"):
            tokenizer = _JsonTokenizer(tokenizers.Tokenizer.from_file(str(path)))
        else:
            tokenizer = sentencepiece.SentencePieceProcessor(str(path))
    except Exception as error:  # `tokenizers` raises plain Exception
        raise JaxAudioError(f"{path} is not a tokenizer that can be read: {error}") from error
    if tokenizer.vocab_size() != config.n_bins:
        raise JaxAudioError(f"{path} has {tokenizer.vocab_size()} pieces, but the config's n_bins is {config.n_bins}.")
    return tokenizer


def stand_in_tokenizer(size: int) -> Tokenizer:
    """For synthetic models: the same kind of tokenizer, over bytes, characters and made-up syllables."""
    from tokenizers import Tokenizer as Pipeline
    from tokenizers import decoders, models, pre_tokenizers

    letters, vowels = string.ascii_lowercase, "aeiou"
    syllables = itertools.chain(
        itertools.product("▁" + letters, letters),
        itertools.product("▁", letters, letters),
        itertools.product(letters, vowels, letters),
    )
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁.,;:!?'", *string.ascii_letters]
    pieces = [*pieces, *map("".join, syllables)][:size]
    pipeline = Pipeline(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace()
    pipeline.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return _JsonTokenizer(pipeline)
