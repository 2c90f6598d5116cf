"""Plain letters for styled ones, and whole words for those that a PDF broke."""

import functools
import itertools
import re
import unicodedata

from jaxaudio.errors import JaxAudioError

MAX_MARKS = 200  # in a row; the time to put them in order grows with their square
_MAY_BE_MARKS = re.compile(rf"[^\w\x00-\u02ff]{{{MAX_MARKS + 1},}}")
# Latin ligatures, letterlike, circled and full-width forms, and mathematical alphabets. NFKC on all of a text would
# also turn 2² into 22, and Chinese commas into Western ones.
_STYLED = re.compile(
    "[ĲĳſǄ-ǌ\u2102-\u2149\u24b6-\u24e9\u2f00-\u2fd5\ufb00-\ufb06＄％＆＋－＠０-９Ａ-Ｚａ-ｚ￠￡￥"
    "\U0001d400-\U0001d7ff\U0001f130-\U0001f149\U0001f150-\U0001f169]|(?<=[0-9０-９])[．／](?=[0-9０-９])"
)
_SMALL_CAPITALS = str.maketrans("ᴀʙᴄᴅᴇꜰɢʜɪᴊᴋʟᴍɴᴏᴘꞯʀꜱᴛᴜᴠᴡʏᴢ", "abcdefghijklmnopqrstuvwyz")
# Phonetic writing has ɪ, ʀ and a few more, so a word needs one of the others.
_IN_SMALL_CAPITALS = re.compile("(?<![ʙɢʜɪʟɴʀʏ])[ʙɢʜɪʟɴʀʏ]*+[ᴀᴄᴅᴇꜰᴊᴋᴍᴏᴘꞯꜱᴛᴜᴠᴡᴢ][ᴀ-ᴢꜰꜱꞯʙɢʜɪʟɴʀʏ]*+")
_SOFT_BREAK = re.compile("[\xad\ufffe](?:[ \t]*+(?:\r\n?|\n)[ \t]*+)?|[\u200b\u2060\ufeff]")
_HYPHEN_BREAK = re.compile(r"(?<![^\W\d_])([^\W\d_]++)[-‐][ \t]*+(?:\r\n?|\n)[ \t]*+(?=([^\W\d_]++))")
_LINE_ENDS_IN_HYPHEN = re.compile(r"[-‐][ \t]*+[\r\n]")
_AFTER_A_HANGING_HYPHEN = {"and", "or", "und", "oder"}  # "pre- and post-war"
_BEGINS_A_COMPOUND = re.compile("well|self|half|(?:twen|thir|for|fif|six|seven|eigh|nine)ty", re.IGNORECASE)


def composed(text: str) -> str:
    """With accents joined to their letters (NFC), as some systems save them apart."""
    if text.isascii():
        return text
    for run in _MAY_BE_MARKS.findall(text):
        for is_mark, marks in itertools.groupby(run, lambda each: unicodedata.category(each)[0] == "M"):
            if is_mark and len(list(marks)) > MAX_MARKS:
                raise JaxAudioError(f"The text has over {MAX_MARKS} combining marks in a row. Remove them.")
    return unicodedata.normalize("NFC", text)


@functools.cache
def _plain(styled: str) -> str:
    if "\U0001f150" <= styled <= "\U0001f169":  # white on black, which Unicode does not decompose
        return chr(ord(styled) - 0x1F150 + ord("A"))
    plain = unicodedata.normalize("NFKC", styled)
    return styled if styled in "℃℉№™℠℡℀℁℅℆" else plain


def plain_letters(text: str) -> str:
    if text.isascii():
        return text
    text = _IN_SMALL_CAPITALS.sub(lambda word: word[0].translate(_SMALL_CAPITALS), text)
    return _STYLED.sub(lambda styled: _plain(styled[0]), text)


def _joined(match: re.Match[str]) -> str:
    before, after = match.groups()
    if after in _AFTER_A_HANGING_HYPHEN:
        return match[0]
    is_compound = (
        len(before) == 1
        or _BEGINS_A_COMPOUND.fullmatch(before) is not None
        or before.isupper() != after.isupper()
        or after.istitle()
    )  # e-mail, Anglo-Saxon
    return before + "-" * is_compound


def whole_words(text: str) -> str:
    if not text.isascii():
        text = _SOFT_BREAK.sub("", text)
    return _HYPHEN_BREAK.sub(_joined, text) if _LINE_ENDS_IN_HYPHEN.search(text) else text
