"""Which language a sentence's numbers are in, for a model that speaks several."""

import re

_HAN = re.compile("[\u4e00-\u9fff]")
_CHINESE_MARK = re.compile("[。！？，：、]")
_KANA_OR_HANGUL = re.compile("[\u3041-\u30fa\uac00-\ud7af]")
_WORD = re.compile(r"(?<![\d°])[^\W\d_²³¼-¾⅐-ⅿ\u4e00-\u9fff]++")
_NAME = re.compile(r"\b(?:El|La|Le|Los|Las|Des|De|Del) (?=[A-Z])")  # Los Angeles
_ENGLISH = re.compile(
    "the|of|and|to|is|are|were|at|it|for|with|that|this|you|we|she|they|my|your|have|had|from|by|be|not|please|costs?"
)
# Frequent in German, French, Spanish, Italian, Portuguese or Dutch, and not words of English.
_OTHER = re.compile(
    "der|das|und|ist|sind|ich|wir|sie|nicht|ein|eine|mit|auf|um|im|es|habe|haben|kostet|uhr|von|zu|den|dem"
    "|le|les|des|du|une|est|et|je|nous|vous|il|elle|dans|avec|sont|ai|ans|au|la|de|un|en|que|qui"
    "|el|los|las|una|por|para|con|del|tengo|tiene|cuesta|y|di|che|sono|ho|gli|della|anni|alle"
    "|os|uma|em|eu|tenho|tem|anos|het|een|ik|zijn|niet|heb|voor"
)


def language_of(text: str, otherwise: str | None) -> str | None:
    """English ("en"), Chinese ("zh"), or None for any other. `otherwise` is for a text that gives no sign."""
    if _KANA_OR_HANGUL.search(text):
        return None
    words = _WORD.findall(text.lower())
    english = sum(bool(_ENGLISH.fullmatch(word)) for word in words)
    # Chinese borrows English names and terms, but not English grammar.
    if len(_HAN.findall(text)) > (2 * len(words) if english else len(words) / 2):
        return "zh"
    # A name or a loanword, such as Zoë or café, is a weaker sign than a word of grammar.
    other = sum(bool(_OTHER.fullmatch(word)) for word in _WORD.findall(_NAME.sub("", text).lower()))
    accented = sum(not word.isascii() and word not in ("µm", "μm", "µg", "μg", "µs", "μs", "ω") for word in words)
    if other + accented / 2 > english:
        return None
    return "en" if english or (otherwise == "zh" and words and not _CHINESE_MARK.search(text)) else otherwise
