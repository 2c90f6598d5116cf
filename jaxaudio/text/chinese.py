"""Numbers in Chinese, which `wetext` spells."""

import functools
import operator
import re
import threading
from typing import Any

from jaxaudio.errors import JaxAudioError, import_extra
from jaxaudio.text.cuts import substituted

_lock = threading.Lock()
# It is given one clause at a time, as its cost grows faster than the text, and only characters that it knows.
_CLAUSE = re.compile(r"(?:[\u4e00-\u9fffA-Za-z0-9 %$¥£°℃²³/:~+=-]|(?<=\d)[.,](?=\d)){1,200}")
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_SIGNS = {
    re.compile(r"−(?=\d)"): "-",
    re.compile(r"(?<=\d)–(?=\d)"): "到",
    re.compile(r"(?<=\d)[：∶](?=\d)"): ":",
    re.compile(r"(?<=\d) ?[×*] ?(?=\d)"): "乘",
    re.compile(r"(?<=\d) ?÷ ?(?=\d)"): "除以",
    re.compile(r"±(?=\d)"): "正负",
    re.compile(r"€ ?(\d+(?:[.,]\d+)*[万亿]?)"): r"\1欧元",
    re.compile(r"(?<=\d) ?€"): "欧元",
}


@functools.cache
def _normaliser() -> Any:
    return import_extra("wetext", "cosyvoice", "Or turn `normalize` off.").Normalizer()


def wetext_normalize(text: str, language: str) -> str:
    with _lock:
        return _normaliser().normalize(text, lang=language)


def _spelt(match: re.Match[str]) -> str:
    written = match[0].strip()
    if not _NUMBER.search(written):
        return match[0]
    try:
        return match[0].replace(written, wetext_normalize(written, "zh") or written)
    except JaxAudioError:
        raise
    except Exception:  # it asserts, and more, on text that its grammar does not cover
        return match[0] if _NUMBER.fullmatch(written) else _NUMBER.sub(_spelt, match[0])


def spell(text: str) -> str:
    for sign, words in _SIGNS.items():
        text = substituted(sign, operator.methodcaller("expand", words), text)
    return substituted(_CLAUSE, _spelt, text)
