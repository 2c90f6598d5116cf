"""What Qwen's tokenizers share: NFC, then one pattern that cuts text into the pieces that BPE works within."""

import functools

from tokenizers import Regex, pre_tokenizers

from jaxaudio.text.letters import composed

SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def splitter() -> pre_tokenizers.Split:
    """Python's own `re` has no Unicode classes."""
    return pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")


def encodable(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which JSON can carry and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def split_pieces(text: str) -> list[str]:
    return [piece for piece, _ in splitter().pre_tokenize_str(composed(encodable(text)))]
