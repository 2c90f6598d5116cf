import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import describe_model
from jaxaudio.batch.input.rows import Row, RowMaker, default_seed
from jaxaudio.batch.output.output import in_running_order
from jaxaudio.models.registry import open_model
from tests.support import PACKS

CLEAN = 'id,text,speed,seed\na,"Hello, café.",1.5,7\nb,"Say ""go""; now.",,\n'
EXPECTED = [("a", "Hello, café.", 1.5, 7), ("b", 'Say "go"; now.', 1.0, default_seed(0, "b"))]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    starter = open_model("starter")

    def read(name, content, model=starter, columns=None, keep=None, **settings):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        maker = RowMaker(describe_model(model, fingerprint=False), folder, Shaping(), 0, settings)
        return [maker.row(entry) for entry in Manifest(folder / name, columns, keep).read(maker.columns)]

    read.folder = folder
    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("windows.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("mac.csv", CLEAN.replace("\n", "\r")),
        ("german.csv", 'sep=;\nID;Text;Speed;Seed\na;Hello, café.;1,5;7\nb;"Say ""go""; now.";;\n'),
        ("titled.csv", "Text,,,\n,,,\n" + CLEAN.replace("\nb", "\n,,,\n\nb") + ",,,\n"),
        ("spaced.csv", ' Id , TEXT, speed,seed,,_notes\na, "Hello, café.", 1.50, 7.0,,x\nb ,"Say ""go""; now."'),
        ("joined.csv", CLEAN.replace("\nb", "\nid,text,speed,seed\nb")),
        ("tabs.tsv", 'id\ttext\tspeed\tseed\na\tHello, café.\t1.5\t7\nb\tSay "go"; now.\n'),
        ("table.txt", CLEAN),
        ("pandas.csv", ',id,text,speed,seed\n0,a,"Hello, café.",1.5,7.0\n1,b,"Say ""go""; now.",,\n2,,,,\n'),
        (
            "r.csv",
            '"","id","text","voice","speed","seed"\n"1","a","Hello, café.",NA,1.5,7\n'
            '"2","b","Say ""go""; now.",NA,NA,NA\n',
        ),
        (
            "pandas.jsonl",
            '{"id": "a", "text": "Hello, café.", "speed": 1.5, "seed": 7.0, "voice": NaN}\n'
            '{"id": "b", "text": "Say \\"go\\"; now.", "speed": "NA", "seed": NaN}',
        ),
        (
            "rows.jsonl",
            '\ufeff{"ID": "a", "Text": "Hello, café.", "speed": "1.5", "seed": 7.0}\r\n\r\n'
            '{"id": "b", "text": "Say \\"go\\"; now.", "seed": null, "voice": ""}',
        ),
    ],
)
def test_a_manifest_as_people_save_it_gives_the_same_rows(read, name, content):
    rows = read(name, content)
    assert [(row.id, row.request.text, row.request.speed, row.request.seed) for row in rows] == EXPECTED
    assert [row.fingerprint for row in rows] == [row.fingerprint for row in read("clean.csv", CLEAN)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "a,Hello.\n", "no header with a column named text"),
        ("a.csv", "id,text,vioce\na,Hi.,x\n", "unknown column vioce"),
        ("a.csv", "text,Text\nHi.,Ho.\n", "column text twice"),
        ("a.csv", "id,text\na,Hello, you.\n", "no column name"),
        ("a.csv", ",id,text\n0,a,Hello, you.\n", "no column name"),
        ("a.csv", "id,text,\na,Hello, you.\n", "no column name"),
        ("a.csv", "text,seed\nHi.,1.5e+00\n", "seed must be a whole number"),
        ("a.csv", "c1|Hi.\nc2|Ho.\nc3 Hum.\n", "other lines of this list"),
        ("a.csv", 'id,text\na,"Hi\nb,Ho\n', "on line 2 .* not closed"),
        ("a.csv", 'id,text\na,"Hi" she said\n', "closing mark"),
        ("a.csv", "text;force_seconds\nHi.;1,250\n", "two ways"),
        ("a.csv", "text,seed\nHi.,1.2E+11\n", "seed must be a whole number"),
        ("a.json", json.dumps([{"text": "Hi."}], indent=1), "not JSON Lines"),
        ("a.jsonl", '{"text": "Hi.", "sped": 2}', "unknown column sped. Rename it speed"),
        ("a.jsonl", '{"text": ["Hi."]}', "text must be a string"),
        ("a.jsonl", '{"text": "Hi.", "voice": 3}', "voice must be"),
        ("a.lst", "a|Hi.|b.wav|Ho.\nb|Hi.|b.wav|Ho.\nc|Hi.|b.wav\n", "other lines of this list"),
        ("a.csv", "text,split\nHi.,train\n", "split must be one of .* add --column split=$"),
        ("a.jsonl", '{"text": "Hi.", "source": "wikipedia"}', "no setting source.* add --column source=$"),
        ("a.csv", "text,voice_id\nHi.,7\n", "--column voice=voice_id"),
    ],
)
def test_what_cannot_be_read_names_the_cause(read, name, content, cause):
    with pytest.raises(JaxAudioError, match=cause):
        read(name, content)


@pytest.mark.parametrize("id", ["../a", "a/../../b", "a//b", ".a", "..\\a", "a\0", "\ud800", "é" * 121, 1.5])
def test_an_id_that_names_no_file_in_the_folder_is_refused(read, id):
    with pytest.raises(JaxAudioError, match=r"\bid\b"):
        read("a.jsonl", json.dumps({"id": id, "text": "Hi."}))


@pytest.mark.parametrize("separator", [",", ";", ", ", "|"])
@pytest.mark.parametrize(
    ("header", "row"),
    [("id,text", "{0},{1}"), ("text,id", "{1},{0}"), ("id,text,seed", "{0},{1}"), (",id,text", "0,{},{}")],
)
def test_stray_quotation_marks_do_not_join_rows(read, separator, header, row):
    texts = ['"Hello.', "Good day.", 'He is 6 foot 2"', "Bye."]
    lines = [header, *(row.format(id, text) for id, text in zip("abcd", texts, strict=True))]
    with pytest.raises(JaxAudioError, match=r"quotation mark on line 2 .* ends on line 4"):
        read("a.csv", "\n".join(lines).replace(",", separator))


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize(
    "text",
    ["One.\nTwo.", "Oh, rain,\nOh, road", "Dear Al,\n\nIt costs 1,000 euros.", "Verse\n\tindented", "好，走\n来，坐"],
)
def test_a_real_cell_of_several_lines_is_one_row(read, separator, text):
    for table in ([("id", "text"), ("a", text)], [("id", "text", "speed"), ("a", text, 2)]):
        file = io.StringIO()
        csv.writer(file, delimiter=separator).writerows(table)
        assert [row.request.text for row in read("a.csv", file.getvalue())] == [text]


def test_with_one_column_a_cell_of_several_lines_is_pointed_out(read):
    with pytest.warns(JaxAudioWarning, match="on line 2 .* ends on line 3"):
        assert len(read("a.csv", 'text\n"Hello.\nHe is 6 foot 2"\n')) == 1


def test_na_is_an_empty_cell_unless_it_is_quoted_or_an_id(read):
    rows = read("a.csv", 'id,text,voice\nNA,"NA",NA\nb,NA,NA\nc,"Say ""NA"".",NA\nNA2,NA means none.\n')
    expected = [("NA", "NA"), ("b", ""), ("c", 'Say "NA".'), ("NA2", "NA means none.")]
    assert [(row.id, row.request.text) for row in rows] == expected
    assert not any(row.request.voice for row in rows)


def test_whole_numbers_as_r_writes_them(read):
    rows = read("a.csv", "text;seed\nHi.;1e+05\nHi.;1.2e+07\nHi.;1,2e+07\n")
    assert [row.request.seed for row in rows] == [100_000, 12_000_000, 12_000_000]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.txt"])
def test_an_ljspeech_list_names_its_files_and_speaks_its_last_column(read, name):
    rows = read(name, 'clip1|"Hello, there.\r\n\r\nclip2|Room 2.|Room two.\r\nwavs/clip3.wav|Six foot"|\r\n')
    expected = [("clip1.wav", '"Hello, there.'), ("clip2.wav", "Room two."), ("wavs/clip3.wav", 'Six foot"')]
    assert [(row.path, row.request.text) for row in rows] == expected


@pytest.mark.parametrize("line", ["c1|Oh, 2.|Oh, two.|", '"c1"|"Oh, 2."|"Oh, two."', '"c1|Oh, 2.|Oh, two."'])
def test_an_ljspeech_list_as_r_or_a_spreadsheet_saves_it(read, line):
    assert [(row.id, row.request.text) for row in read("a.txt", line)] == [("c1", "Oh, two.")]


@pytest.mark.parametrize("text", ["Either|or, she said.", "Press 1|2 to go on.", "2024 | A good year", "A1|B2\nGo on."])
def test_plain_text_that_holds_a_bar_stays_plain(read, text):
    assert [row.request.text for row in read("a.txt", text)] == text.splitlines()


def ids_and_texts(rows):
    return [(row.id, row.text) for row in rows]


SENTENCES = ["Shut the gate.", "Feed the hens, she said.", "Is it late?"]


def listed(form):
    """Three lines of one form, in which {n} is the line's number and {s} its sentence."""
    return "".join(form.format(n=number, s=sentence) + "\n" for number, sentence in enumerate(SENTENCES, 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "form", "id", "columns"),
    [
        ("a.txt", "a{n}|anna|{s}", "a{n}", None),
        ("a.csv", "a{n}|{n}|{s}", "a{n}", None),
        ("a.txt", "a{n}|Anna Smith|{s}", "a{n}", None),
        ("a.txt", "/data/a{n}.wav|{s}", "data/a{n}", None),
        ("a.txt", "../wavs/a{n}.wav|{s}", "wavs/a{n}", None),
        ("a.csv", "C:\\data\\a{n}.flac|{s}", "data/a{n}", None),
        ("a.lst", "u{n}|{s}", "u{n}", None),
        ("a.tsv", "10_20_00000{n}\t{n} {s}\t{s}", "10_20_00000{n}", None),
        ("text", "uttid_{n}\t{s}", "uttid_{n}", None),
        ("text", "uttid_{n} {s}", "uttid_{n}", "id=1,text=2"),
        ("a.list", "clips/a{n}.wav|anna|EN|{s}", "clips/a{n}", "id=1,text=4"),
        ("a.txt", "{s}|a{n}|2", "a{n}", "id=2,text=1"),
        ("a.txt", "a{n};{s};7", "a{n}", "id=1,text=2"),
        ("a.csv", 'a{n},"{s}",7', "a{n}", "id=1,text=2"),
        ("a.jsonl", '{{"Cut": "c{n}", "_s": [{{"Text": "{s}"}}]}}', "c{n}", "id=cut,text=_s[0].text"),
    ],
)
def test_a_corpus_list_gives_its_ids_and_its_sentences(read, name, form, id, columns):
    expected = [(id.format(n=number), sentence) for number, sentence in enumerate(SENTENCES, 1)]
    assert ids_and_texts(read(name, listed(form), columns=columns)) == expected


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("last", ["7", "{n}", "anna", "p{n}.wav", "very calm"])
def test_a_last_column_that_is_no_text_is_not_spoken(read, name, last):
    with pytest.warns(JaxAudioWarning, match="Speaking column 2 .*--column id=1,text=2,voice=3") as caught:
        assert [row.text for row in read(name, listed("a{n}|{s}|" + last))] == SENTENCES
    assert len(caught) == 1


def test_numbers_may_be_spelt_in_the_last_column(read):
    rows = read("a.txt", "p1|Dr. Who|Doctor Who\np2|12|twelve\np3|$5|five dollars\np4|Go.\n")
    assert [row.text for row in rows] == ["Doctor Who", "twelve", "five dollars", "Go."]


@pytest.mark.parametrize("speaker", ["anna", "19"])
def test_a_line_without_its_text_does_not_speak_its_speaker(read, speaker):
    with pytest.raises(JaxAudioError, match="other lines of this list"):
        read("a.txt", (listed("a{n}|anna|{s}") + "a4|anna|\n").replace("anna", speaker))


def test_a_third_column_can_be_the_voice(read):
    for name, columns in (("a.lst", None), ("a.txt", "id=1,text=2,voice=3")):
        (row,) = read(name, "u1|Shut the gate.|p.wav", columns=columns)
        assert (row.id, row.text, row.request.voice) == ("u1", "Shut the gate.", str(read.folder / "p.wav"))


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("text", listed("uttid_{n} {s}"), "start with ids.*--column id=1,text=2"),
        ("text", "103-1240-0000 SHUT THE GATE\n103-1240-0001 FEED THE HENS\n", "start with ids"),
        ("a.txt", listed("a{n}|{s}|Ferme la porte {n}."), "not clear.*--column id=1,text="),
        ("a.list", listed("clips/a{n}.wav|anna|EN|{s}"), "not clear.*--column id=1,text=4"),
        ("a.txt", listed("{s}|a{n}"), "not clear.*--column text=1"),
        ("a.txt", "intro|Hello.\noutro|Goodbye.\n", "--column id=1,text=2.*--column id=$"),
        ("a.txt", listed("a{n};{s};7"), "--column id=1,text=2"),
        ("a.tsv", "path\tsentence\n" + listed("a{n}.mp3\t{s}"), "--column text=NAME"),
        ("a.jsonl", '{"supervisions": [{"text": "Hi."}]}', r"--column text=NAME.*items\[0\].text"),
    ],
)
def test_where_columns_are_ambiguous_the_message_names_the_flag(read, name, content, advice):
    with pytest.raises(JaxAudioError, match=advice):
        read(name, content)


@pytest.mark.filterwarnings("ignore:.*(is read as plain text|Speaking whole lines)")
@pytest.mark.parametrize(
    ("form", "columns"),
    [
        ("198{n} was a good year.", None),
        ("B1{n} is a vitamin.", None),
        ("ERR_40{n} means that it failed.", None),
        ("2024-01-0{n} {s}", None),
        ("{n}. {s}", None),
        ("{n}.\t{s}", None),
        ("202{n} | {s}", None),
        ("uttid_{n} {s}", "id="),
        ("a{n}|{s}", "id="),
    ],
)
def test_prose_that_starts_with_a_number_or_a_code_is_spoken_whole(read, form, columns):
    assert [row.text for row in read("a.txt", listed(form), columns=columns)] == listed(form).splitlines()


@pytest.mark.parametrize("later", ["Bye.", 'He said "go" then.', 'He is 6 foot 2"', '"And more.'])
def test_in_a_tsv_of_whole_rows_a_stray_quotation_mark_is_text(read, later):
    texts = ["Hi.", '"Feed the hens, she said.', "Good day.", later, "The end."]
    table = "id\ttext\t_votes\n" + "".join(f"a{number}\t{text}\t2\n" for number, text in enumerate(texts))
    assert [row.text for row in read("a.tsv", table)] == texts


def test_a_row_that_holds_names_of_fields_is_not_the_header(read):
    texts = ["One.", "Two.", "We test images, text, voice, speed, and more.", "Four."]
    table = "id,text\n" + "".join(f'a{number},"{text}"\n' for number, text in enumerate(texts))
    for name, content in (("a.csv", table), ("a.txt", "\n".join(texts))):
        assert [row.text for row in read(name, content)] == texts


def test_a_corpus_has_keys_of_its_own(read):
    line = json.dumps({"audio_filepath": "/data/a.wav", "text": "Hi.", "duration": 1.2, "normalized_text": "hi"})
    for how, id in (({}, "1"), ({"columns": "id=audio_filepath"}, "data/a"), ({"keep": "duration"}, "1")):
        with pytest.warns(JaxAudioWarning, match="Ignoring the column .*normalized_text .*--keep") as caught:
            assert ids_and_texts(read("a.jsonl", line, **how)) == [(id, "Hi.")]
        assert len(caught) == 1


def test_a_long_cell_leaves_the_csv_modules_limit_alone(read):
    assert len(read("a.csv", f'id,text\na,"{"Go on. " * 30_000}"\n')[0].text) > 200_000
    assert csv.field_size_limit() < 32_000_000


def test_a_column_for_people_is_ignored_with_a_warning(read):
    with pytest.warns(JaxAudioWarning, match="Ignoring the column remarks"):
        (row,) = read("a.csv", "text,Remarks\nHi.,Check this one.\n,The end.\n")
    assert row.request.text == "Hi."


def test_plain_text_takes_its_ids_from_line_numbers(read):
    rows = read("a.txt", '\ntext\n\n"Well, text, then," she said.\r\n')
    assert [(row.id, row.request.text) for row in rows] == [("2", "text"), ("4", '"Well, text, then," she said.')]


def test_a_table_with_one_column_keeps_its_commas(read):
    rows = read("a.csv", 'text\nOne, two.\n"Three, four."\n"Five," he said.\n')
    assert [row.request.text for row in rows] == ["One, two.", "Three, four.", '"Five," he said.']


def test_a_seed_tts_list_gives_its_transcript_to_the_models_that_take_one(read):
    line = "u1|What was said.|clips/a.wav|What to say.|truth.wav\n"
    for model, transcript in (("starter", None), (PACKS / "cosyvoice3" / "tiny", "What was said.")):
        (row,) = read("meta.lst", line, open_model(model))
        assert (row.id, row.request.text, row.request.voice_text) == ("u1", "What to say.", transcript)
        assert row.request.voice == str(read.folder / "clips" / "a.wav")


def test_songs_come_from_upstreams_lines_or_from_a_table(read):
    model = open_model(PACKS / "yue2" / "tiny")
    (read.folder / "tune.abc").write_text("X:1\n")
    song = {"id": "s", "tags": "folk", "lyrics": "la\nla", "abc_path": "tune.abc", "lang": "en"}
    (line,) = read("songs.jsonl", json.dumps(song | {"semantic_sampling": {"top_k": 5}}), model, style="rock")
    table = 'id,style,lyrics,abc_path,semantic_sampling\r\ns,folk,"la\r\nla",tune.abc,"{""top_k"": 5}"\r\n'
    assert read("songs.csv", table, model)[0].request == line.request
    assert (line.request.style, line.request.abc, line.request.seed) == ("folk", "X:1\n", default_seed(0, "s"))


def test_settings_fill_only_what_a_row_leaves_out(read):
    assert [row.request.speed for row in read("a.csv", CLEAN, speed="2")] == [1.5, 2.0]
    with pytest.raises(JaxAudioError, match="has no setting instruct"):
        read("a.csv", CLEAN, instruct="Whisper.")


def test_seeds_and_fingerprints_stay_what_results_files_hold(read):
    (row,) = read("a.csv", "id,text,force_seconds\na,Hi.,2\n")
    assert (row.request.seed, row.fingerprint) == (2649998842, "23df4a75e5bd0d1f4ff88d133800e6ee")


@given(
    st.lists(st.text('ab ,;\t"\n|é', min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
)
def test_no_text_is_lost_from_a_table(read, texts, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    try:
        assert [row.request.text for row in read("any.csv", file.getvalue())] == texts
    except JaxAudioError as error:
        assert "look like rows" in str(error) and any("\n" in text and separator in text for text in texts)


def test_rows_run_longest_first_unless_voices_would_be_encoded_again():
    def ordered(voices):
        return in_running_order([Row(n, "", "", None, "", f"v{n % voices}", n) for n in range(300)])

    assert [row.line for row in ordered(3)] == list(range(299, -1, -1))
    voices = [row.voice for row in ordered(100)]
    assert voices == sorted(voices)
