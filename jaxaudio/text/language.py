"""Which language a sentence's numbers are in, for a model that speaks several."""

import re

_HAN = re.compile("[\u4e00-\u9fff]")
_KANA_OR_HANGUL = re.compile("[\u3041-\u30fa\uac00-\ud7af]")
_WORD = re.compile(r"(?<![\d°])[^\W\d_²³¼-¾⅐-⅞\u4e00-\u9fff]++")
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
    if characters := len(_HAN.findall(text)):
        # Chinese borrows English names and terms, but not English grammar.
        if characters > (2 * len(words) if english else len(words) / 2):
            return "zh"
    other = sum(bool(_OTHER.fullmatch(word)) or (len(word) > 1 and not word.isascii()) for word in words)
    if other > english:
        is_loan = other == 1 and len(words) > 2 and all(word.isascii() or word == "café" for word in words)
        return otherwise if is_loan and otherwise == "en" else None
    return "en" if english or (otherwise == "zh" and len(words) > 1) else otherwise
