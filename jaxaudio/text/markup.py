"""The words that Markdown, HTML and SSML show. Whatever only looks like markup stays as it was written."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jaxaudio.text.cuts import edited

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

Tags = re.Pattern[str] | None  # a model's own tags, which every step of reading leaves untouched

_DEEPEST = 12  # levels of lists and their items; the parser drops whatever lies past its own limit of 20
_END = "\n\n"
_MAY_BE_MARKUP = re.compile(r"[*_`<|\\]|~~|&#?\w+;|\][(:]|(?:^|[\r\n])[ \t]*+(?:[-+#>=•◦▪‣]|[0-9]++[.)]\s)")

_BLOCK_TAGS = (
    "address|article|aside|blockquote|body|caption|dd|details|div|dl|dt|figcaption|figure|footer|form|h[1-6]|header|hr"
    "|html|li|main|nav|ol|option|p|pre|section|summary|table|tbody|tfoot|thead|title|tr|ul|speak"
)
_SPACE_TAGS = "br|td|th|s|img|input|button|label|select|sup|audio|video|source|iframe|meta|link|voice|token|w"
PAIRED_TAGS = (
    "a|abbr|b|bdi|big|cite|code|del|dfn|em|font|i|ins|kbd|mark|q|samp|small|span|strike|strong|sub|time|tt|u|var"
)
_INLINE_TAGS = f"{PAIRED_TAGS}|center|col|colgroup|wbr|break|desc|emphasis|lang|lexicon|lookup|phoneme|prosody|say-as"
# Attributes must have values, or "a<b and c>d" would be a tag.
_ATTRIBUTES = (
    r"""(?:\s++(?:[\w:.-]++\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s<>]++)"""
    r"|allowfullscreen|autoplay|checked|controls|disabled|download|hidden|open|required|selected))*+\s*+/?>"
)
_TAG = re.compile(
    rf"</?(?:(?P<block>{_BLOCK_TAGS})|(?P<space>{_SPACE_TAGS})|{_INLINE_TAGS}){_ATTRIBUTES}|<!doctype|<\?xml", re.I
)
_TAG_NAME = re.compile(r"<(/?)([\w-]+)")
# A tag that stands as a word does. Other elements than the paired ones often lack an end tag, so they need surer signs.
NAMED_TAG = re.compile(
    rf"""(?<![^\s("'“‘])</?(?i:{PAIRED_TAGS})>(?=[)"'”’.,;:!?]*+(?:\s|\Z))"""
    r"|(?<=[A-Za-z,] )<(?![bh]r>)\w+>(?=[.,?]| [a-z])"
)
_VENDOR_TAG = re.compile(rf"</?(?:amazon|google|mstts|o):[\w-]++{_ATTRIBUTES}")  # CommonMark has no colons in tags
_UNSEEN = re.compile(r"<(?<!`<)(?:!--|(script|style|head)(?:\s[^<>]*+)?>)", re.I)
_SENTENCE_TAGS = re.compile(r"</s>\s*+<s>")
_RAISED = re.compile(r"(?<=\w)<sup>(-?[0-9]{1,3}|st|nd|rd|th)</sup>")
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_QUOTE_MARKS = re.compile(r"^(?:[ \t]*+>(?![=\d]))++", re.MULTILINE)
_BULLET = re.compile(r"^([ \t]*+)[•◦▪‣][ \t]*+", re.MULTILINE)
_DEEP_MARKS = re.compile(r"^(?:[ \t]*+(?:[-+*>]|#{1,6})(?=[ \t]))++[ \t]*+", re.MULTILINE)
_ITEM_MARKS = re.compile(r"\[[ xX]\] |(?:> )++")
_DEFINITION = re.compile(r"\[[^\[\]]++\]:\s*+<?(?:https?://|mailto:|www\.|\.{0,2}/|#)")
_TABLE_RULE = re.compile(r"^(?=[^\n|]*+\|)(?=[^\n-]*+-)[-|: \t]++$", re.MULTILINE)
_CELL_END = re.compile(r"(?<!\\)\|")
# Emphasis that is never closed, or that CommonMark refuses, as it does in **注意：**请.
_STRAY_MARKS = re.compile(
    r"(?<![*A-Za-z0-9)])\*++(?=[^\W\d])|(?<![*\w)])\*{2,}+(?=\S)|(?<=[^\s*])\*{2,}+(?![A-Za-z0-9(])"
    r"|(?<=[a-z.!?,])\*(?![\w(*])"
)
_ENDS_IN_OPERAND = re.compile(r"[A-Za-z0-9)]")


def between_tags(change: Callable[[str], str], text: str, keep: Tags) -> str:
    parts, start = [], 0
    for tag in keep.finditer(text) if keep else ():
        parts += [change(text[start : tag.start()]), tag[0]]
        start = tag.end()
    return "".join([*parts, change(text[start:])])


def _model_tag(state: "StateInline", silent: bool) -> bool:
    keep = state.env["keep"]
    if silent or not keep or not (tag := keep.match(state.src, state.pos, state.posMax)):
        return False
    state.push("text_special", "", 0).content = tag[0]
    state.pos = tag.end()
    return True


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt, rules_block

    def too_deep(state: "StateBlock", start: int, end: int, silent: bool) -> bool:
        if state.level < _DEEPEST:
            return False
        rules_block.paragraph(state, start, end, silent)
        state.tokens[-2].content = _DEEP_MARKS.sub("\n", state.tokens[-2].content).lstrip()
        return True

    def definition(state: "StateBlock", start: int, end: int, silent: bool) -> bool:
        """Accept a link definition only if it has a URL: "[Ann]: Hello" is a line of a play."""
        line = state.src[state.bMarks[start] + state.tShift[start] : state.eMarks[start]]
        return bool(_DEFINITION.match(line)) and rules_block.reference(state, start, end, silent)

    # Indented text is prose. The parser's quotations take quadratic time, and its tables drop surplus cells.
    parser = MarkdownIt("commonmark").enable("strikethrough")
    parser.disable(["code", "html_block", "blockquote", "inline", "text_join"])
    parser.block.ruler.before("fence", "too_deep", too_deep)
    parser.block.ruler.at("reference", definition)
    parser.inline.ruler.after("text", "model_tag", _model_tag)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # no address is followed
    parser.parse("a", {})  # it lists its rules on first use, which two threads must not do at once
    parser.inline.ruler.getRules(""), parser.inline.ruler2.getRules("")
    return parser


def unseen_spans(text: str) -> Iterator[tuple[int, int | None]]:
    """Where each comment, script and style starts and ends. One that is never closed has no end."""
    position, unclosed = 0, set()
    for opening in _UNSEEN.finditer(text):
        closer = f"</{opening[1].lower()}>" if opening[1] else "-->"
        if opening.start() < position or closer in unclosed:
            continue
        if closing := re.compile(closer, re.I if opening[1] else 0).search(text, opening.end()):
            position = closing.end()
        else:
            unclosed.add(closer)
        yield opening.start(), closing and position


def _without_hidden(text: str) -> str:
    """Remove comments, scripts and styles. An unclosed one stays, or it would hide the rest of the text."""
    return edited(text, lambda _: ((start, end, "") for start, end in unseen_spans(text) if end))


def _named_tags(tokens: "list[Token]") -> set[int]:
    """The indices of the tags that a sentence speaks about, as in "Write <b> here": words with no partner."""
    opened: dict[str, list[int]] = {}
    alone = []
    for index, token in enumerate(tokens):
        if token.type == "html_inline" and (tag := _TAG_NAME.match(token.content)):
            waiting = opened.setdefault(tag[2].lower(), [])
            if not tag[1]:
                waiting.append(index)
            elif waiting:
                waiting.pop()
            else:
                alone.append(index)

    def is_a_word(index: int) -> bool:
        before = tokens[index - 1].content[-2:] if index else ""
        after = "".join(token.content[:8] or "\n" for token in tokens[index + 1 : index + 2])
        return bool(NAMED_TAG.match(before + tokens[index].content + after, len(before)))

    return set(filter(is_a_word, itertools.chain(alone, *opened.values())))


def _shown(tokens: "list[Token]") -> Iterator[str]:
    last, is_product = "", []
    named = _named_tags(tokens)
    for index, token in enumerate(tokens):
        if token.type == "image":
            text = "".join(_shown(token.children or []))
        elif token.type in ("softbreak", "hardbreak"):
            text = "\n"
        elif token.type == "html_inline" and index not in named and (tag := _TAG.match(token.content)):
            text = _END if tag["block"] else " " if tag["space"] else ""
        elif token.markup.startswith("*"):  # 2*3*4 is no emphasis
            if token.nesting == 1:
                is_product.append(bool(_ENDS_IN_OPERAND.match(last)))
            text = token.markup * (is_product[-1] if token.nesting == 1 else is_product.pop())
        elif token.type == "text":
            text = _STRAY_MARKS.sub("", token.content)
        else:
            text = token.content
        last = text[-1:] or last
        yield text


def _inline(source: str, env: dict[str, Any]) -> str:
    if not (rule := _TABLE_RULE.search(source)):
        return _inline_words(source, env)
    start = source.rfind("\n", 0, max(0, rule.start() - 1)) + 1  # of the header
    rows = (_CELL_END.split(row) for row in _TABLE_RULE.sub("", source[start:]).split("\n"))
    cells = ((_inline_words(cell, env).strip() for cell in row) for row in rows)
    lines = (", ".join(filter(None, row)) for row in cells)
    return _END.join(filter(None, [_inline_words(source[:start], env).strip(), *lines]))


def _inline_words(source: str, env: dict[str, Any]) -> str:
    tokens: list[Token] = []
    _parser().inline.parse(source, _parser(), env, tokens)
    return "".join(_shown(tokens))


def _blocks(text: str, keep: Tags) -> Iterator[str]:
    env, number, opens_item = {"keep": keep}, "", False
    for token in _parser().parse(text, env):
        if token.type == "list_item_open":
            number += f"{token.info}{token.markup} " if token.info else ""  # it is seen, and may be a year
            opens_item = True
        elif token.type == "inline":
            marks = _ITEM_MARKS.match(token.content) if opens_item else None
            yield number + _inline(token.content[marks.end() if marks else 0 :], env)
            number, opens_item = "", False
        elif token.type == "fence":
            is_language = len(token.info.split()) == 1 and token.content and not token.info.istitle()
            yield from (number, "" if is_language else token.info.strip("~ "), token.content)
            number = ""
    yield number


def without_markup(text: str, keep: Tags = None) -> str:
    """A blank line follows each heading, list item, table row and paragraph. White space at the ends is kept."""
    if not _MAY_BE_MARKUP.search(text) or not (source := text.strip()):
        return text
    before, after = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
    source = source.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    if "<" in source:
        source = _SENTENCE_TAGS.sub(_END, _VENDOR_TAG.sub("", _without_hidden(source)))
        source = _RAISED.sub(lambda raised: raised[1].translate(_SUPERSCRIPTS), source)
    source = _BULLET.sub(r"\1- ", _QUOTE_MARKS.sub("", source))
    return before + _END.join(filter(None, _blocks(source, keep))) + after
