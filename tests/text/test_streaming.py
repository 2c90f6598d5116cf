import pytest

from jaxaudio import JaxAudioError, SpeechRequest
from jaxaudio.models.script import FrontEnd
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.splitting import clean
from jaxaudio.text.streaming import MAX_HELD, MAX_UNSEEN, safe_end

LEXICON = Lexicon.of({"New York City": "the city", "重庆市": "崇庆"})


def _pieces(text, size):
    held = ""
    for start in range(0, len(text), size):
        held += text[start : start + size]
        end = safe_end(held, LEXICON)
        yield held[:end]
        held = held[end:]
    yield held


def _read(pieces):
    front_end = FrontEnd(SpeechRequest(lexicon=LEXICON), "en")
    return clean("".join(" | ".join(front_end.read(piece)[0]) for piece in pieces))


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize(
    "text",
    [
        "It was - 5 or -5 °C on Jan. 5, 2021 at 6 p.m. on a 10 km walk for $2.5 million in 1999. Then No. 6 came.",
        'Wait <break time="1.5 s"/> for New York City & the **old, slow** [night train](https://example.com/a) now.',
        "Here it is:\n\n## The plan\n- a long rope\n- 5 m of it\n\nAll won-\nderful, <!-- a note. Yes --> `a * b` too.",
        "我们今天去重庆市看看，好吗？",
    ],
)
def test_pieces_are_read_as_the_whole_is(text, size):
    pieces = list(_pieces(text, size))
    assert "".join(pieces) == text and _read(pieces) == _read([text])
    assert sum(map(bool, pieces)) > 1


@pytest.mark.parametrize("form", ["<!-- {} -->", "<script>{}</script>", "![](data:{})"])
def test_long_unseen_text_is_not_spoken(form):
    unseen = form.format(("Cut this. " if form[0] == "<" else "QUJD") * 400)
    assert _read(_pieces(f"Hello. {unseen} Goodbye.", 50)) == "Hello. Goodbye."


def test_a_comment_that_stays_open_is_refused_at_a_limit():
    with pytest.raises(JaxAudioError, match="still open after 100,000"):
        safe_end("<!--" + "a" * MAX_UNSEEN)


def test_little_is_held_back():
    assert [text[safe_end(text) :] for text in ("We walked ho", "It is 5. ", "It costs $4.")] == ["ho", "", "costs $4."]
    assert safe_end("[" + "word " * MAX_HELD) > 0
