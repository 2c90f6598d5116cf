"""From a user's text to the token ids of each chunk."""

import itertools
import math
import re
import string
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.models.pocket_tts.config import PocketConfig, VocabularyConfig
from jaxaudio.models.script import UNKNOWN_LANGUAGE, FrontEnd, Script
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.text.qwen import encodable
from jaxaudio.text.splitting import split_text

DEFAULT_MAX_TOKENS = 50
LONGEST_CHUNK = 1000  # tokens; only upstream's rule can leave a chunk over its budget
_KEPT_CHUNKS = 32  # of those measured, so that a short text's need no tokenising again
_CLOSERS = " \"'”’)]»"
_PAUSES = ",;:-–—"
_PAUSE_AFTER_END = re.compile(r"([.!?…])\s*[,;:]")


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def vocab_size(self) -> int: ...

    def id_to_piece(self, token: int) -> str: ...


class _JsonTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def id_to_piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token)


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


@dataclass(frozen=True)
class Chunk:
    text: str
    tokens: list[int]
    frames_after_eos: int
    max_frames: int
    noise: bytes = b""  # float32 [max_frames, latent], if it has been drawn ahead


class Chunker:
    def __init__(self, config: PocketConfig, tokenizer: Tokenizer, language: str | None = None) -> None:
        self.tokenizer, self.language = tokenizer, language or UNKNOWN_LANGUAGE
        self._config = config
        self._replacements = {ord(old): new for old, new in config.replace_characters.items()}
        self._readable: set[str] = set()  # the characters that were found so

    def chunks(self, text: str, max_tokens: int | None = None, split: str = "default") -> list[Chunk]:
        return self.read(text, SpeechRequest(max_tokens=max_tokens, split=split))[1]

    def read(self, text: str, request: SpeechRequest) -> tuple[Script, list[Chunk]]:
        """With the settings of `request`."""
        budget, kept = request.max_tokens or DEFAULT_MAX_TOKENS, dict[str, Chunk]()

        def chunk(part: str) -> Chunk:
            if len(kept) > _KEPT_CHUNKS:
                kept.clear()
            return kept.get(part) or kept.setdefault(part, self._chunk(part))

        def cut(passage: str) -> list[str]:
            if request.split == "upstream":
                return self._split_as_upstream(encodable(passage), budget)
            return split_text(passage, lambda part: len(chunk(part).tokens), budget)

        script = FrontEnd(request, self.language).script(text, cut)
        self._check_readable(text if request.split == "upstream" else "".join(script.chunks))
        chunks = [chunk(part) for part in script.chunks]
        seconds = request.force_seconds
        return script, chunks if seconds is None else self._forced(chunks, seconds * request.speed)

    def _forced(self, chunks: list[Chunk], seconds: float) -> list[Chunk]:
        """They share the frames by their tokens, and each has at least one."""
        spare = max(0, round(seconds * self._config.mimi.frame_rate) - len(chunks))
        sizes = list(itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        spans = zip(chunks, itertools.pairwise(spare * size // (sizes[-1] or 1) for size in sizes), strict=True)
        return [replace(chunk, max_frames=1 + end - start) for chunk, (start, end) in spans]

    def _pieces(self, character: str) -> list[str]:
        return list(map(self.tokenizer.id_to_piece, self.tokenizer.encode(character.translate(self._replacements))))

    def _is_unknown(self, character: str) -> bool:
        """A letter that is encoded byte by byte counts too, since the training texts hardly had it."""
        if unicodedata.category(character)[0] not in "LNS":
            return False
        pieces = self._pieces(character)
        return "<unk>" in pieces or (character.isalpha() and any(piece.startswith("<0x") for piece in pieces))

    def _check_readable(self, text: str) -> None:
        """The model cannot speak a letter, digit or symbol that its tokenizer lacks."""
        if self._readable.issuperset(text):
            return
        characters = set(text) - self._readable
        unknown = set(filter(self._is_unknown, characters))
        self._readable |= characters - unknown
        if not unknown:
            return
        shown = ", ".join(itertools.islice(filter(unknown.__contains__, dict.fromkeys(text)), 8))
        letters = [character in unknown for character in text if character.isalnum()]
        if 2 * sum(letters) > len(letters) and any("<unk>" in self._pieces(character) for character in unknown):
            raise JaxAudioError(
                f"This model cannot read the text: its tokenizer lacks most of the letters, such as {shown}. Use a "
                "model that speaks the text's language."
            )
        warn(f"This model's tokenizer lacks {shown}, so the speech may skip or garble that part. Write it another way.")

    def _chunk(self, text: str) -> Chunk:
        text, tail = self._prepare(text)
        tokens = self.tokenizer.encode(text)
        recommended = self._config.model_recommended_frames_after_eos
        max_frames = math.ceil((len(tokens) / 3 + 2) * self._config.mimi.frame_rate)
        return Chunk(text, tokens, tail if recommended is None else recommended, max_frames)

    def _prepare(self, text: str) -> tuple[str, int]:
        """The text as the model was trained to read it, and how many frames should follow its end."""
        config = self._config
        text = text.strip()
        if self._replacements:
            text = _PAUSE_AFTER_END.sub(r"\1", " ".join(text.translate(self._replacements).split()))
        if not text:
            raise JaxAudioError("The text has nothing to say: it is empty.")
        text = text.replace("\n", " ").replace("\r", " ").replace("  ", " ")
        if config.remove_semicolons:
            text = text.replace(";", ",")
        tail = 5 if len(text.split()) <= 4 else 3
        if config.capitalize_first_letter:
            text = text[0].upper() + text[1:]
        if config.append_terminal_punctuation:
            text = _with_end_mark(text)
        if config.pad_with_spaces_for_short_inputs and len(text.split()) < 5:
            text = " " * 8 + text
        return text, tail

    def _split_as_upstream(self, text: str, budget: int) -> list[str]:
        encode, decode = self.tokenizer.encode, self.tokenizer.decode

        def inside_number(ids: list[int], cut: int) -> bool:
            before, after = decode(ids[max(0, cut - 8) : cut]), decode(ids[cut : cut + 8])
            return before[-1:] == "." and before[-2:-1].isdigit() and after[:1].isdigit()

        segments = []
        for sentence in self._cut(encode(self._prepare(text)[0].strip()), ".!...?", inside_number):
            clauses = self._cut(encode(decode(sentence).strip()), ",;:") if len(sentence) > budget else []
            segments += clauses if len(clauses) > 1 else [sentence]
        longest = max(map(len, segments))
        if longest > LONGEST_CHUNK:
            raise JaxAudioError(f'{longest} tokens in a row have no punctuation. Use split="default", which cuts them.')
        if longest > budget:
            warn(f"A chunk of {longest} tokens is over the budget of {budget}, so words may be skipped.")
        parts: list[str] = []
        room = 0
        for segment in segments:
            if parts and len(segment) <= room:
                parts[-1] += " " + decode(segment)
            else:
                parts.append(decode(segment))
                room = budget
            room -= len(segment)
        return parts

    def _cut(
        self, ids: list[int], probe: str, joined: Callable[[list[int], int], bool] = lambda ids, cut: False
    ) -> list[list[int]]:
        """Cut after each run of the marks in `probe`."""
        marks = set(self.tokenizer.encode(probe)[1:])
        cuts = [i for i in range(1, len(ids)) if ids[i - 1] in marks and ids[i] not in marks and not joined(ids, i)]
        return [ids[start:end] for start, end in itertools.pairwise([0, *cuts, len(ids)])]


def _with_end_mark(text: str) -> str:
    core = text.rstrip(_CLOSERS)
    if not core or core[-1] in ".!?…":
        return text
    if core[-1] in _PAUSES:
        return core.rstrip(_PAUSES + " ") + "." + text[len(core) :].strip()
    return text + "."
