"""From a user's text to the token ids of the segments that are spoken one by one."""

import functools
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, import_extra
from jaxaudio.files import read_json, read_text
from jaxaudio.models.cosyvoice3.config import QWEN_FOLDER, TOKEN_RATE
from jaxaudio.models.script import FrontEnd, Script
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.text.chinese import wetext_normalize
from jaxaudio.text.qwen import encodable, splitter
from jaxaudio.text.splitting import check_has_speech, is_chinese, split_text
from jaxaudio.weights.checkpoint import Checkpoint

TOKENIZER_FILES = [f"{QWEN_FOLDER}/{name}" for name in ("vocab.json", "merges.txt", "tokenizer_config.json")]
MARKER = "<|endofprompt|>"
SYSTEM_TEXT = "You are a helpful assistant."
SEGMENT_TOKENS = 80
_ENOUGH, _TOO_FEW = 60, 20  # upstream closes a segment only past the first size, and joins one under the second
_CHINESE_EDITS = {"²": "平方", "³": "立方", ".": "。", " - ": "，", **dict.fromkeys("（）【】`", ""), "——": " "}
_STRAY_SPACE = re.compile(r"(?<![\x00-\x1f!-\x7f]) | (?![\x00-\x1f!-\x7f])")
_NEEDS_SPELLING = re.compile(r"[\d$£€¥%&@°]")
# The normaliser knows Chinese and English. A letter that neither uses marks another language.
_OTHER_LETTER = re.compile(r"[^\W\d_a-zA-Z²³¼½¾éµ\u4e00-\u9fff]")
_ENDED = re.compile(r"[.!?…,;:。！？；，、：>\]][\"'”’)»」』）]*$")
MAX_PROMPT_CHARACTERS = 2000
MAX_SEGMENT_TOKENS = 2000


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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plain_ids"}

    @functools.cached_property
    def _plain_ids(self) -> Callable[[str], list[int]]:
        """A voice's prompt comes with every request, and a segment is measured before it is encoded."""
        return functools.lru_cache(256)(lambda text: self._bpe.encode(text).ids)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Tokenizer":
        vocabulary, merges, settings = (checkpoint.file(name) for name in TOKENIZER_FILES)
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


def prompt_text(transcript: str = "", instruction: str = "") -> str:
    """What the language model reads before the text. A part that already has the marker is taken as it is."""
    for part in (instruction, transcript):
        if MARKER in part:
            return part
    return f"{SYSTEM_TEXT} {instruction.strip()}".rstrip() + MARKER + transcript.strip()


def _spelt_as_upstream(text: str, tokenizer: Tokenizer) -> str:
    """Numbers, dates and units as `wetext`'s words. Tags such as [AH0] stay as they are."""
    parts, language = tokenizer.tags.split(text), "zh" if is_chinese(text) else "en"
    for index in range(0, len(parts), 2):
        if _NEEDS_SPELLING.search(part := parts[index]) and not _OTHER_LETTER.search(part):
            try:
                spelt = wetext_normalize(part, language)
            except JaxAudioError:
                raise
            except Exception:  # it asserts on text that its grammar does not cover
                continue
            spelt = re.sub(r'\\(["\\])', r"\1", spelt)  # it leaves its own escapes in
            parts[index] = part.replace(part.strip(), spelt or part.strip())
    return "".join(parts)


def default_segments(text: str, tokenizer: Tokenizer) -> list[str]:
    segments = split_text(text, lambda part: len(tokenizer.encode(part)), SEGMENT_TOKENS)
    if not _ENDED.search(segments[-1]):
        segments[-1] += "。" if is_chinese(segments[-1][-1]) else "."
    return segments


def _in_words(digits: re.Match[str]) -> str:
    spell = import_extra("inflect", "cosyvoice").engine().number_to_words
    return spell(digits[0]) if len(digits[0]) <= 36 else " ".join(map(spell, digits[0]))  # it has no larger names


def _tidy_chinese(text: str) -> str:
    text = _STRAY_SPACE.sub("", text.replace("\n", ""))
    for old, new in _CHINESE_EDITS.items():
        text = text.replace(old, new)
    trimmed = text.rstrip("，,、")
    return text if trimmed == text else trimmed + "。"


def _clauses(text: str, enders: str) -> list[str]:
    clauses: list[str] = []
    for body, ender, quote in re.findall(f'([^{enders}]*+)([{enders}])(["”]?)', text):
        if body:
            clauses.append(body + ender)
        if clauses:
            clauses[-1] += quote
    return clauses


def _packed(clauses: list[str], size: Callable[[str], int]) -> list[str]:
    segments = [""]
    for clause in clauses:
        if size(segments[-1] + clause) > SEGMENT_TOKENS and size(segments[-1]) > _ENOUGH:
            segments.append("")
        segments[-1] += clause
    if len(segments) > 1 and size(segments[-1]) < _TOO_FEW:
        segments[-2:] = [segments[-2] + segments[-1]]
    return segments


def upstream_segments(text: str, tokenizer: Tokenizer, normalize: bool | None) -> list[str]:
    """Upstream's rule: with no normaliser (None), with wetext (True), or with its text front end off (False)."""
    if normalize is False or not text.strip() or ("<|" in text and "|>" in text):
        return [text]
    text = text.strip()
    chinese = is_chinese(text)
    if normalize:
        text = _spelt_as_upstream(text, tokenizer)
    text = _tidy_chinese(text) if chinese else re.sub(r"\d+", _in_words, text)
    enders = "。？！；：、.?!;" if chinese else ".?!;:"
    clauses = _clauses(text if text[-1] in enders else text + enders[0], enders)
    segments = _packed(clauses, len if chinese else lambda part: len(tokenizer.encode(part)))
    return [part for part in segments if any(unicodedata.category(letter)[0] not in "PS" for letter in part)]


@dataclass
class TextSegment:
    """The text ids of one segment. Streamed text adds to them, from another thread, until the segment is closed."""

    ids: deque[int] = field(default_factory=deque)
    closed: bool = True
    forced_tokens: int | None = None


def check_prompt(name: str, text: str | None) -> None:
    if len(text or "") > MAX_PROMPT_CHARACTERS:
        raise JaxAudioError(f"{name} is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")


def check_request(request: SpeechRequest) -> None:
    check_prompt("The transcript", request.voice_text)
    check_prompt("The instruction", request.instruct)
    source = request.source
    if source is not None:
        if request.text or request.instruct or request.force_seconds:
            raise JaxAudioError("A source recording sets the words and length. Leave out the text and any instruction.")
        if not isinstance(source, Audio | bytes) and not (
            isinstance(source, str | os.PathLike) and os.path.isfile(source)
        ):
            raise JaxAudioError(f"The source {source!s:.300} is not a file.")
    elif not isinstance(request.text, str):
        if request.force_seconds or request.split == "sentences":
            raise JaxAudioError('force_seconds and split="sentences" need the text whole, as one string.')
        if request.split == "upstream" and (request.normalize or request.lexicon):
            raise JaxAudioError('With split="upstream", normalize and lexicon need the text whole, as one string.')


def read_script(text: str, request: SpeechRequest, tokenizer: Tokenizer) -> Script:
    """Under the default rules, a system text before the marker is no part of it."""
    said = text.rpartition(MARKER)[2]
    if request.split != "upstream":
        return FrontEnd(request, None, tokenizer.tags).script(said, lambda part: default_segments(part, tokenizer))
    check_has_speech(said)
    lexicon_alone = FrontEnd(replace(request, normalize=False), None, tokenizer.tags)
    script = lexicon_alone.script(text, lambda whole: upstream_segments(whole, tokenizer, request.normalize))
    script.check_not_empty()
    return script


def text_segments(script: Script, request: SpeechRequest, tokenizer: Tokenizer, room: int) -> list[TextSegment]:
    """`room` is the most speech tokens that a segment can have."""
    segments = [TextSegment(deque(tokenizer.encode(part))) for part in script.chunks]
    sizes = [len(segment.ids) for segment in segments]
    if max(sizes, default=0) > MAX_SEGMENT_TOKENS:
        raise JaxAudioError(f"A segment is over the limit of {MAX_SEGMENT_TOKENS:,} tokens. Use the default split.")
    if request.force_seconds and segments:
        spare = max(0, round(request.force_seconds * request.speed * TOKEN_RATE) - len(segments))
        counts = 1 + np.diff(spare * np.cumsum([0, *sizes]) // sum(sizes))
        if counts.max() > room:
            raise JaxAudioError(f"With this voice a segment lasts at most {room // TOKEN_RATE} s. Lower force_seconds.")
        for segment, count in zip(segments, counts.tolist(), strict=True):
            segment.forced_tokens = count
    return segments
