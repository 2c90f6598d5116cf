import pickle
import re

import pytest

from jaxaudio import JaxAudioError
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.reading import as_spoken

ENTRIES = {"SQL": "sequel", "Nguyễn": "Win, or so"}


@pytest.mark.parametrize(
    ("entries", "written", "spoken"),
    [
        ({"cat": "dog"}, "Cat, cat's, catalog, bobcat", "dog, dog's, catalog, bobcat"),
        ({"US": "you ess"}, "Tell us, US.", "Tell us, you ess."),
        ({"New": "a", "New York": "b", "New York City": "c"}, "New York  City, New\nYork Cit, New", "c, b Cit, a"),
        ({"a": "b", "b": "c a"}, "a b", "b c a"),
        ({"C#": "see sharp", ".NET": "dot net", "&": "and"}, "C# on ASP.NET, R&D", "see sharp on ASP dot net, R and D"),
        ({"重庆": "崇庆", "重": "众", "AI": "人工智能"}, "去重庆学AI很重要", "去崇庆学人工智能很众要"),
        ({"O'Neil": "oh kneel", "café": "caffay"}, "O’Neil's cafe\u0301", "oh kneel's caffay"),
        ({"911": "nine eleven", "5": "V"}, "**911** and 2.5", "nine eleven and two point five"),
        ({"breath": "air", "给": "[j][ǐ]", "a": "[AH0]"}, "[breath] breath 给 a", "[breath] air [j][ǐ] [AH0]"),
    ],
)
def test_whole_terms_are_replaced_once_and_longest_first(entries, written, spoken):
    assert as_spoken(written, "en", Lexicon.of(entries), re.compile(r"\[(breath|AH0)\]")) == spoken


@pytest.mark.parametrize(
    "content",
    [
        'SQL,sequel\nNguyễn,"Win, or so"',
        "\ufeffWord\tSay as\r\n\r\nSQL\tsequel\r\nNguyễn\tWin, or so\t\r\n",
        "Our names\n;\nterm;pronunciation;note\nSQL; sequel;a language\nNguyễn;Win, or so\nSQL;sequel",
        ',written,spoken\n0,SQL,sequel\n1,Nguyễn,"Win, or so"\n',
        'word,ipa\nSQL,sequel\nNguyễn,"Win, or so"',
        "Mot;Prononciation\rSQL;sequel\rNguyễn;Win, or so",
        "word|ipa|spoken\nSQL|x|sequel\nNguyễn||Win, or so",
        'Spoken,Written\nsequel,SQL\n"Win, or so",Nguyễn\n',
    ],
)
def test_a_table_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "names.csv").write_bytes(content.encode())
    assert Lexicon.of(tmp_path / "names.csv") == Lexicon.of(ENTRIES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nc,d,e\n", "Line 2 .* has 3"),
        ("a,b\nc\n", "Line 2 .* has 1"),
        ("a,b\n,d\n", "Line 2 .* needs both"),
        ("a,b\na,c\n", "Line 2 .* second spelling"),
        ('a,"b\nc,d\n', "line 1 .* not closed"),
        ("word,how it sounds\na,b", "Line 1 .* header or an entry"),
        ("word,spoken\n", "no entries"),
        ("a" * 201 + ",b", "limit of 200"),
    ],
)
def test_a_bad_table_is_refused_by_its_line(tmp_path, content, message):
    (tmp_path / "names.csv").write_text(content)
    with pytest.raises(JaxAudioError, match=message):
        Lexicon.of(str(tmp_path / "names.csv"))


@pytest.mark.parametrize("source", [3, ["a", "b"], {"a": 1}, {"": "a"}, "missing.csv"])
def test_anything_else_is_refused(source):
    with pytest.raises(JaxAudioError):
        Lexicon.of(source)


def test_an_entry_that_looks_like_a_header_is_kept(tmp_path):
    for content in ("read,reed\ntext,say\nword,wurd", "word,spoken\nword,wurd\nread,reed\ntext,say"):
        (tmp_path / "names.csv").write_text(content)
        assert Lexicon.of(tmp_path / "names.csv") == Lexicon.of({"read": "reed", "text": "say", "word": "wurd"})


def test_a_lexicon_is_a_value():
    lexicon = Lexicon.of(ENTRIES)
    same = [pickle.loads(pickle.dumps(lexicon)), Lexicon.of(dict(reversed(ENTRIES.items())))]
    assert {lexicon, *same} == {lexicon} and lexicon.digest != Lexicon.of({"SQL": "ess cue ell"}).digest
