import re

import pytest

from jaxaudio.text.reading import as_spoken, visible_text
from jaxaudio.text.splitting import clean

TAGS = re.compile(r"(\[breath\]|\[AH0\]|\[j\]|\[ǐ\]|</?strong>|<\|endofprompt\|>)")


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("## Plan\n**Bring** a _map_\n- rope\n- ~~old~~ tent\n\nGo", "Plan. Bring a map. rope. old tent. Go"),
        ("Title\n=====\nText\n\n---\n\n> Said\n> so", "Title. Text. Said so"),
        ("Read [the guide](https://example.com/a_b 'Tip') ![a cat](cat.png)", "Read the guide a cat"),
        ("Read [this][1].\n\n[1]: https://example.com", "Read this."),
        ("a&nbsp;b &amp; c&#33;<br>d", "a b & c! d"),
        ('<h1 class="x">Plan</h1><ul><li>one</li><li><b>tw</b>o</li></ul>', "Plan. one. two"),
        ("<style>p {}\n\n</style>Hi<!-- not\n\nthis --> you<script>go()</script>", "Hi you"),
        ("| a | b |\n|---|--:|\n| `c` | d | e |", "a, b. c, d, e"),
        ("Run `a_b * c`:\n```sh\nls *.py\n```\nDone", "Run a_b * c: ls *.py. Done"),
        ("1. Mix\n2. Bake\n   - [x] well\n\n• cool", "1. Mix. 2. Bake. well. cool"),
        ("**注意：**请带**3**本书", "注意：请带3本书"),
        (
            "Write <b> for <b> bold </b> text<p>One <br> two<p> three <i>four",
            "Write <b> for bold text. One two. three four",
        ),
        ("**Half of it", "Half of it"),
        ("10<sup>2</sup> on the 1<sup>st</sup>", "10² on the 1st"),
        ('<speak><s>Hi</s><s><prosody rate="slow">you</prosody></s></speak>', "Hi. you"),
        ('<say-as interpret-as="x">A</say-as> <amazon:effect name="whispered">b</amazon:effect>', "A b"),
        ("The ﬁrst ﬂoor, 𝐆𝐨𝐨𝐝, ｍｙ ｆｒｉｅｎｄ, Ⓗⓘ, ʜᴇʟʟᴏ", "The first floor, Good, my friend, Hi, hello"),
        ("won\ufffederful won-\nderful won-\r\n  derful won\xad\nderful", "wonderful wonderful wonderful wonderful"),
        ("Anglo-\nSaxon e-\nmail, pre-\nand post-war", "Anglo-Saxon e-mail, pre- and post-war"),
        ("a well-\nknown twenty-\nfive", "a well-known twenty-five"),
        ("~~~ Chapter One ~~~\nText", "Chapter One. Text"),
    ],
)
def test_only_the_visible_words_are_left(written, seen):
    assert clean(visible_text(written)) == seen


@pytest.mark.parametrize(
    "written",
    [
        "a < b and c > d, a<b and c>d, List<String>, <name>",
        "2 * 3 * 4, 2*3*4, 2**8 and 3**2, a*b",
        "snake_case_name, C#, an A* grade, C:\\Users",
        "Write <b> or <time> here.",
        'End it with </i>, "<a>" or a <div> tag. <em> is stress.',
        "1984. It was cold.",
        "First.\n\n    An indented paragraph.\n\n\tAnd another.",
        "[Ann]: Hello\n\n[Bob]: Hi",
        ">5 came, |x| + |y|",
        "An <!-- open comment and a <script> tag",
        "x² is ½，好吗？（是）",
    ],
)
def test_what_only_looks_like_markup_loses_nothing(written):
    assert clean(visible_text(written)) == clean(written)


@pytest.mark.parametrize("opening", ["> ", "- ", "1. ", "> - ", "[", "![", "**", "<div>"])
def test_no_word_is_lost_however_deep_it_lies(opening):
    closing = {"[": "](/a)", "![": "](/a)", "**": "**", "<div>": "</div>"}.get(opening, "")
    seen = visible_text(f"before\n\n{opening * 60}deep{closing * 60}\n\nafter")
    assert re.findall("[a-z]{2,}", seen) == ["before", "deep", "after"]


def test_a_list_of_many_levels_keeps_every_item():
    text = "".join(f"{'  ' * level}- item{level}\n" for level in range(40))
    assert clean(visible_text(text)) == ". ".join(f"item{level}" for level in range(40))


def test_a_models_own_tags_pass():
    written = "*Say* <strong>21</strong> [breath](softly) [AH0][j][ǐ] <|endofprompt|>"
    assert as_spoken(written, None, keep=TAGS) == written.replace("*", "").replace("21", "twenty-one")
    assert as_spoken("<strong>Go</strong>", "en") == "Go"
