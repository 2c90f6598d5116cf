import pytest

from jaxaudio import JaxAudioError
from jaxaudio.text.pauses import split_at_pauses


@pytest.mark.parametrize(
    ("tag", "seconds"),
    [
        ('<break time="500ms"/>', 0.5),
        ("<break time='1.5s' />", 1.5),
        ("<BREAK TIME=“.25 s”>", 0.25),
        ("<break time=2s/>", 2),
        ('<break time="10000ms"></break>', 10),
        ("<break/>", 0.5),
        ('<break strength="x-strong"/>', 1.25),
        ('<break strength="weak" time="3s"/>', 3),
    ],
)
def test_a_break_is_a_pause(tag, seconds):
    assert split_at_pauses(f"One.{tag} {tag}Two.") == (["One.", " ", "Two."], [seconds, seconds])


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ('<break time="10.1s"/>', "limit of 10 s"),
        ('<break time="500"/>', "in s or ms"),
        ('<break time="-1s"/>', "in s or ms"),
        ('<break tmie="1s"/>', "in s or ms"),
        ('<break time="1s"', "in s or ms"),
        ('<break strength="huge"/>', "x-weak"),
    ],
)
def test_a_bad_break_is_refused(tag, message):
    with pytest.raises(JaxAudioError, match=message):
        split_at_pauses(f"One {tag} two")


@pytest.mark.parametrize("text", ["", "Take a break.", "<breakfast>", "cost <break even"])
def test_other_text_is_whole(text):
    assert split_at_pauses(text) == ([text], [])
