"""From a user's text to the segments that are spoken one by one."""

import functools
import importlib
import re
import threading
import unicodedata
from collections.abc import Callable
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.tokenizer import MARKER, Tokenizer
from jaxaudio.text.splitting import is_chinese, split_text

SYSTEM_TEXT = "You are a helpful assistant."
SEGMENT_TOKENS = 80
_ENOUGH, _TOO_FEW = 60, 20  # upstream closes a segment only past the first size, and joins one under the second
_CHINESE_EDITS = {"²": "平方", "³": "立方", ".": "。", " - ": "，", **dict.fromkeys("（）【】`", ""), "——": " "}
_STRAY_SPACE = re.compile(r"(?<![\x00-\x1f!-\x7f]) | (?![\x00-\x1f!-\x7f])")
_NEEDS_SPELLING = re.compile(r"[\d$£€¥%&@°]")
# The normaliser knows Chinese and English. A letter that neither uses marks another language.
_OTHER_LETTER = re.compile(r"[^\W\d_a-zA-Z²³¼½¾éµ\u4e00-\u9fff]")
_ENDED = re.compile(r"[.!?…,;:。！？；，、：>\]][\"'”’)»」』）]*$")
_normaliser_lock = threading.Lock()


def extra(module: str, remedy: str = "") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JaxAudioError(f"This needs {module}: install jaxaudio with its `cosyvoice` extra{remedy}.") from error


def prompt_text(transcript: str = "", instruction: str = "") -> str:
    """What the language model reads before the text. A part that already has the marker is taken as it is."""
    for part in (instruction, transcript):
        if MARKER in part:
            return part
    return f"{SYSTEM_TEXT} {instruction.strip()}".rstrip() + MARKER + transcript.strip()


@functools.cache
def _normaliser() -> Any:
    return extra("wetext", ", or turn `normalize` off").Normalizer()


def _spell_out(text: str, language: str, tokenizer: Tokenizer) -> str:
    """Numbers, dates and units as words. Tags such as [AH0] stay as they are."""
    parts = tokenizer.tags.split(text)
    for index in range(0, len(parts), 2):
        if _NEEDS_SPELLING.search(part := parts[index]) and not _OTHER_LETTER.search(part):
            with _normaliser_lock:
                spelt = _normaliser().normalize(part, lang=language)
            spelt = re.sub(r'\\(["\\])', r"\1", spelt)  # it leaves its own escapes in
            parts[index] = part.replace(part.strip(), spelt or part.strip())
    return "".join(parts)


def _language(text: str) -> str:
    return "zh" if is_chinese(text) else "en"


def default_segments(text: str, tokenizer: Tokenizer, normalize: bool) -> list[str]:
    def split(text: str) -> list[str]:
        return split_text(text, lambda part: len(tokenizer.encode(part)), SEGMENT_TOKENS)

    segments = split(text)
    if normalize:
        language = _language(text)
        segments = [part for segment in segments for part in split(_spell_out(segment, language, tokenizer))]
    if not _ENDED.search(segments[-1]):
        segments[-1] += "。" if is_chinese(segments[-1][-1]) else "."
    return segments


def _in_words(digits: re.Match[str]) -> str:
    spell = extra("inflect").engine().number_to_words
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
        text = _spell_out(text, _language(text), tokenizer)
    text = _tidy_chinese(text) if chinese else re.sub(r"\d+", _in_words, text)
    enders = "。？！；：、.?!;" if chinese else ".?!;:"
    clauses = _clauses(text if text[-1] in enders else text + enders[0], enders)
    segments = _packed(clauses, len if chinese else lambda part: len(tokenizer.encode(part)))
    return [part for part in segments if any(unicodedata.category(letter)[0] not in "PS" for letter in part)]
