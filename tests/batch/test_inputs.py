"""Parquet, gzip and addresses; mapped and kept columns; the pool of voices."""

import collections
import datetime
import functools
import gzip
import hashlib
import http.server
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc
import uuid
import warnings
import zipfile
from decimal import Decimal

import fsspec
import jax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, JaxAudioWarning, load_networks
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch import run_batch
from jaxaudio.batch.input import manifest as manifests
from jaxaudio.batch.input import voices as recordings
from jaxaudio.batch.input.columns import RESERVED, Entry
from jaxaudio.batch.input.kept import InferredTypes
from jaxaudio.batch.input.locations import folder_of, named_in_cell
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import describe_model, model_fingerprint
from jaxaudio.batch.input.rows import RowMaker
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.models.registry import open_model
from tests.batch.jobs import FEW_RUNGS, TINY, records_in, short_rows
from tests.support import PACKS, ROOT

CLEAN = "id,text,speed,seed\n1,Hello.,1.5,7\n2,Café.,,\n"
FIELDS = dict.fromkeys(["id", "text", "voice", "speed", "seed", "split"], False)
model_named = functools.cache(lambda name: open_model(name if name == "starter" else PACKS / name / "tiny"))


def rows_of(location, columns=None, keep=None, voices=None, model="starter", seed=0, **settings):
    manifest = Manifest(location, columns, keep)
    facts = describe_model(model_named(model), fingerprint=False)
    maker = RowMaker(facts, manifest.folder, Shaping(), seed, settings, voices and VoicePool(voices))
    return [maker.row(entry) for entry in manifest.read(maker.columns)]


def prints(rows):
    return [(row.id, row.fingerprint) for row in rows]


def parquet(table, **how):
    file = io.BytesIO()
    pq.write_table(pa.table(table), file, **how)
    return file.getvalue()


def put(folder, name, content):
    with fsspec.open(f"{folder}/{name}", "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return f"{folder}/{name}"


@pytest.fixture
def save(tmp_path):
    return functools.partial(put, tmp_path)


@pytest.fixture
def bucket():
    return f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    "table",
    [
        {"id": [1, 2], "text": ["Hello.", "Café."], "speed": [1.5, None], "seed": [7, None], "voice": [None, None]},
        {
            "ID": pa.array(["1", "2"]).dictionary_encode(),
            "Text": pa.array(["Hello.", "Café."], pa.large_string()),
            "speed": [Decimal("1.50"), None],
            "seed": [7.0, float("nan")],
            "__index_level_0__": [5, 6],
        },
        {"id": [1.0, None], "text": ["Hello.", "Café."], "speed": ["1.5", ""], "seed": pa.array([7, None], "uint8")},
    ],
)
def test_parquet_gives_the_rows_that_a_table_does(save, table):
    expected = prints(rows_of(save("a.csv", CLEAN)))
    for name in ("a.parquet", "part-0"):
        assert prints(rows_of(save(name, parquet(table, row_group_size=1)))) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "\ufefftext\r\nHi.\r\n"), ("a.jsonl", '{"text": "Hi."}'), ("a.lst", "a|b|c|Hi."), ("a.txt", "Hi.")],
)
def test_every_text_format_may_be_compressed(save, name, text):
    (row,) = rows_of(save(f"{name}.GZ", gzip.compress(text.encode())))
    assert row.text == "Hi." and prints([row]) == prints(rows_of(save(name, text)))


def test_a_line_that_inflates_far_is_refused_before_it_is_in_memory(save, monkeypatch):
    monkeypatch.setattr(manifests, "MAX_LINE", 100_000)
    path = save("a.txt.gz", gzip.compress(b"a" * 2**20) * 40)

    def refused():
        with pytest.raises(JaxAudioError, match=r"Line 1 .* over the limit"):
            Manifest(path).read(FIELDS)

    assert peak_bytes(refused) < 8 << 20


def test_a_pipe_can_be_a_manifest():
    for content in (CLEAN.encode(), parquet({"text": ["Hello.", "Café."]})):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        assert [row.text for row in rows_of(f"/dev/fd/{reader}")] == ["Hello.", "Café."]
        os.close(reader)


def noise(count):
    return [hashlib.sha256(bytes(str(number), "ascii")).hexdigest() for number in range(count)]


def spoilt(content, start, count=40):
    return content[:start] + b"\xff" * count + content[start + count :]


def damaged_files():
    table = parquet({"text": noise(2000)}, row_group_size=500, use_dictionary=False)
    third = pq.ParquetFile(io.BytesIO(table)).metadata.row_group(2).column(0).data_page_offset
    packed = gzip.compress("\n".join(noise(2000)).encode())
    return {
        "empty.parquet": b"",
        "text.parquet": CLEAN.encode(),
        "cut.parquet": table[: len(table) // 2],
        "header.parquet": spoilt(table, third),
        "page.parquet": spoilt(table, third + 2000),
        "text.txt.gz": CLEAN.encode(),
        "cut.txt.gz": packed[: len(packed) // 2],
        "middle.txt.gz": spoilt(packed, len(packed) // 2),
        "stored.txt.gz": spoilt(gzip.compress("\n".join(noise(2000)).encode(), 0), 30_000),
    }


def test_damage_anywhere_gets_one_message_and_changes_nothing(save, tmp_path, monkeypatch):
    model = model_named("starter")
    monkeypatch.setattr(type(model), "load", lambda *_, **__: pytest.fail("the weights were loaded"))
    cases = [(name, content, "or is damaged") for name, content in damaged_files().items()]
    for name, content, cause in [*cases, ("other.parquet", parquet({"sentence": ["Hi."]}), "has no column text")]:
        with pytest.raises(JaxAudioError, match=f"{name} .*{cause}") as caught:
            run_batch(save(name, content), tmp_path / "out", model)
        assert str(caught.value).isprintable() and not (tmp_path / "out").exists()


def test_parquet_columns_that_are_not_used_are_not_read(save):
    table = parquet({"text": ["Hi."], "_other": noise(1)})
    start = pq.ParquetFile(io.BytesIO(table)).metadata.row_group(0).column(1).dictionary_page_offset
    path = save("a.parquet", spoilt(table, start))
    assert [row.text for row in rows_of(path)] == ["Hi."]
    with pytest.raises(JaxAudioError, match="damaged"):
        rows_of(path, keep="_other")


def in_each_format(save, rows):
    table = {name: [row[name] for row in rows] for name in rows[0]}
    lines = [",".join(table), *(",".join(map(str, row.values())) for row in rows)]
    return [
        save("a.parquet", parquet(table)),
        save("a.jsonl", "\n".join(map(json.dumps, rows))),
        save("a.csv", "\n".join(["A title", *lines])),
        save("a.txt", "\n".join(lines)),
    ]


def test_columns_go_by_the_users_names(save):
    row = {"Clip ID": "NA", "Sentence": "Hi.", "text": "Not this.", "split": "train", "seed": 3, "Age": 40}
    expected = prints(rows_of(save("clean.csv", "id,text,seed\nNA,Hi.,3")))
    for path in in_each_format(save, [row]):
        rows = rows_of(path, ["text=sentence", "ID=clip_id,split="], ["Age,split", "written=text,their_seed=seed"])
        assert prints(rows) == expected
        assert rows[0].columns == {"Age": 40, "split": "train", "written": "Not this.", "their_seed": 3}
        with pytest.warns(JaxAudioWarning, match="Ignoring the column age"):
            assert prints(rows_of(path, {"text": "Sentence", "id": "Clip ID", "split": None})) == expected


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"columns": "text=sentnce"}, "no column sentnce, which --column names"),
        ({"columns": "text=sentence,voice=clip"}, "no column clip, which --column names. It has key, sentence"),
        ({"columns": "text=sentence", "keep": "age"}, "no column age, which --keep names"),
        ({"keep": "key"}, "no column text.*--column text=NAME"),
        ({"columns": "sentence=text"}, "Did you mean text=sentence"),
        ({"columns": "sentence"}, "takes FIELD=NAME"),
        ({"columns": ["text=a", "text=b"]}, "text twice"),
        ({"keep": "a=key,A=sentence"}, "two columns the name"),
        ({"keep": [3]}, "takes names of columns"),
    ],
)
def test_a_column_that_is_missing_or_badly_named_gets_one_message(save, how, cause):
    for path in in_each_format(save, [{"key": "a", "sentence": "Hi."}]):
        with pytest.raises(JaxAudioError, match=cause):
            Manifest(path, **how).read(FIELDS)


def test_rows_need_no_text_if_the_job_has_one(save):
    for path in in_each_format(save, [{"id": "a"}])[:2]:
        assert [row.text for row in rows_of(path, text="Hi.")] == ["Hi."]


def test_a_kept_column_cannot_take_a_name_of_ours():
    assert {"id", "text", "audio", "path", "seconds", "flags", "file_name"} <= RESERVED
    for name in RESERVED:
        for keep in (name, f"a, {name.upper()}", {name: "other"}):
            with pytest.raises(JaxAudioError, match=f"its own {name}, .* --keep original_"):
                Manifest("a.csv", keep=keep)


def test_parquet_keeps_its_types_and_they_leave_the_fingerprint_alone(save):
    kept = pa.table(
        {
            "small": pa.array([1, None], "int8"),
            "label": pa.array(["a", "b"]).dictionary_encode(),
            "when": pa.array([datetime.datetime(2024, 1, 2, 3), None], pa.timestamp("ms", "UTC")),
            "price": [Decimal("1.10"), None],
            "raw": [b"\xff", b""],
            "nested": [{"a": 1.5, "b": "x"}, None],
            "a.b": [[1, None], []],
        }
    )
    path = save("a.parquet", parquet(kept.append_column("text", [["Hi.", "Ho."]])))
    manifest = Manifest(path, keep=kept.column_names)
    columns = [entry.columns for entry in manifest.read(FIELDS)]
    assert pa.Table.from_pylist(columns, pa.schema(manifest.kept_types())).equals(kept)
    with pytest.warns(JaxAudioWarning, match="Ignoring"):
        assert prints(rows_of(path, keep=kept.column_names)) == prints(rows_of(path))


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1", "", "NA", "-3"], "int64", [1, None, None, -3]),
        (["1", "2.5", "1,5", "1e-05", "-Inf"], "double", [1.0, 2.5, 1.5, 1e-5, float("-inf")]),
        (["TRUE", "false"], "bool", [True, False]),
        (["7", "007", "+44"], "string", ["7", "007", "+44"]),
        (["3.9", "3.10"], "string", ["3.9", "3.10"]),
        (["NA", "DE", ""], "string", ["NA", "DE", None]),
        (["NA"], "string", ["NA"]),
        (["1.50", "x"], "string", ["1.50", "x"]),
        (["1,250"], "string", ["1,250"]),
        (["34", "1.200"], "string", ["34", "1.200"]),
        (["9007199254740993", "0.5"], "string", ["9007199254740993", "0.5"]),
        (["9223372036854775808"], "string", ["9223372036854775808"]),
        (["", ""], "string", [None, None]),
    ],
)
@pytest.mark.filterwarnings("ignore:The column x .* is kept as text")
def test_a_tables_column_takes_the_type_that_fits_all_of_it(save, cells, kind, values):
    manifest = Manifest(save("a.csv", "text;x\n" + "".join(f"Hi.;{cell}\n" for cell in cells)), keep="x")
    found = [entry.columns["x"] for entry in manifest.read(FIELDS)]
    assert (repr(found), str(manifest.kept_types()["x"])) == (repr(values), kind)


def test_json_keeps_lists_and_objects_and_says_when_it_cannot(save):
    rows = [{"a": [], "b": {"x": 1}, "c": 1}, {"a": [1, 2.5], "b": {"y": "z"}, "c": ["d"]}, {"c": "\ud800"}]
    manifest = Manifest(save("a.jsonl", "\n".join(json.dumps(row | {"text": "Hi."}) for row in rows)), keep="a,b,c")
    with pytest.warns(JaxAudioWarning, match="column c .* as text.* line 2"):
        first, second, third = manifest.read(FIELDS)
    assert (first.columns, second.columns) == (rows[0] | {"c": "1"}, rows[1] | {"c": '["d"]'})
    assert "not valid Unicode" in third.problem
    struct = pa.struct({"x": pa.int64(), "y": pa.string()})
    assert manifest.kept_types() == {"a": pa.list_(pa.float64()), "b": struct, "c": pa.string()}


def test_where_r_quotes_all_text_a_bare_na_is_empty(save):
    rows = rows_of(save("a.csv", '"text","country"\n"Hi.","NA"\n"Ho.",NA\n'), keep="country")
    assert [row.columns["country"] for row in rows] == ["NA", None]


def test_a_kept_value_that_is_nested_too_deeply_fails_only_its_row(save):
    lines = [f'{{"text": "Hi.", "k": {"[" * depth}{"]" * depth}}}' for depth in (900, 1)]
    deep, plain = Manifest(save("a.jsonl", "\n".join(lines)), keep="k").read(FIELDS)
    assert "nested more than 100 deep" in deep.problem and plain.columns == {"k": []}


def read_through(manifest):
    collections.deque(manifest.read(FIELDS), 0)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_small_parquet_file_of_long_texts_is_not_unpacked_at_once(save):
    texts = pa.DictionaryArray.from_arrays(pa.array([0] * 128, "int32"), ["a" * 200_000])
    path = save("a.parquet", parquet({"text": texts}, store_schema=False))
    assert peak_bytes(lambda: read_through(Manifest(path))) < 32 * 200_000


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt", "a.lst.gz", "a.parquet"])
def test_rows_are_parsed_as_they_are_asked_for_in_constant_memory(save, monkeypatch, name):
    def manifest_of(count):
        form = {"a.jsonl": '{{"text": "{1}"}}', "a.txt": "{1}"}.get(name, "u{0}|{1}")
        texts = [f"Say {number}{' on and on' * 20}." for number in range(count)]
        lines = "id|text\n" * (name == "a.csv") + "\n".join(form.format(*row) for row in enumerate(texts))
        content = parquet({"text": texts}) if name == "a.parquet" else lines.encode()
        return Manifest(save(name, gzip.compress(content, 1) if name.endswith("gz") else content))

    monkeypatch.setattr(manifests, "CHECKED_ROWS", 50)
    short, long = (peak_bytes(functools.partial(read_through, manifest_of(count))) for count in (1000, 4000))
    assert long < short + 100_000
    made, new = [], Entry.__new__
    monkeypatch.setattr(Entry, "__new__", lambda *given, **named: made.append(None) or new(*given, **named))
    manifest = manifest_of(1000)
    entries = manifest.read(FIELDS)
    assert 50 < len(made) < 200 and manifest.count in (1000, 1001) and len(list(entries)) == 1000


def test_a_named_key_is_looked_for_before_any_row_is_given(save, monkeypatch):
    monkeypatch.setattr(manifests, "CHECKED_ROWS", 2)
    path = save("a.jsonl", '{"text": "Hi."}\n' * 5 + '{"text": "Hi.", "clip": "me.wav"}')
    assert [row.voice_name for row in rows_of(path, "voice=clip")] == [None] * 5 + ["me.wav"]
    with pytest.raises(JaxAudioError, match="no column clp"):
        Manifest(path, "voice=clp").read(FIELDS)


def test_rows_that_share_a_voice_file_do_not_look_at_it_again(save, monkeypatch):
    voice = save("me.wav", b"sound")
    manifest = Manifest(save("a.csv", "text,voice\n" + "Hi.,me.wav\n" * 3))
    maker = RowMaker(describe_model(model_named("starter"), False), manifest.folder, Shaping(), 0, {})
    first, *others = manifest.read(maker.columns)
    maker.row(first)
    with monkeypatch.context() as patch:
        for call in ("stat", "lstat", "getcwd"):
            patch.delattr(os, call)
        found = [(maker.row(entry).request.voice, *maker.files_named(entry.values)) for entry in others]
    assert found == [(voice, voice)] * 2


_WITHOUT_JAX = """
import pickle, sys
jobs = pickle.load(sys.stdin.buffer)
rows = [[maker.row(entry) for entry in manifest.read(maker.columns)] for manifest, maker in jobs]
pickle.dump((rows, [name for name in ("jax", "flax", "scipy") if name in sys.modules]), sys.stdout.buffer)
"""


def test_another_process_makes_the_same_rows_without_jax(save, tmp_path):
    save("pool/a.wav", b"sound")
    speech = Manifest(save("a.parquet", parquet({"text": ["Hi."], "year": [1999]})), keep="year")
    songs = Manifest(save("a.csv", "style,lyrics\nfolk,la"))
    makers = [
        RowMaker(describe_model(model_named(model)), tmp_path, Shaping(loudness=-20), 3, settings, pool)
        for model, settings, pool in [
            ("cosyvoice3", {"lexicon": {"Hi": "Ho"}}, VoicePool(tmp_path / "pool")),
            ("yue2", {}, None),
        ]
    ]
    jobs = list(zip((speech, songs), makers, strict=True))
    command = [sys.executable, "-c", _WITHOUT_JAX]
    done = subprocess.run(command, input=pickle.dumps(jobs), stdout=subprocess.PIPE, cwd=ROOT, check=True)
    expected = [[maker.row(entry) for entry in manifest.read(maker.columns)] for manifest, maker in jobs]
    assert pickle.loads(done.stdout) == (expected, [])


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("aé", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(JSON_VALUES, min_size=1, max_size=4))
@settings(max_examples=40)
def test_any_json_column_can_be_written_as_parquet(values):
    inferred = InferredTypes(["x"], "")
    with warnings.catch_warnings(action="ignore"):
        for value in values:
            inferred.see(1, {"x": value})
    column = pa.array([inferred.typed({"x": value})["x"] for value in values], inferred.arrow_types()["x"])
    assert pq.read_table(io.BytesIO(parquet({"x": column})))["x"].to_pylist() == column.to_pylist()


def test_a_recording_counts_by_content_wherever_it_is(save, bucket):
    save("me.wav", b"sound")
    (local,) = rows_of(save("a.csv", "id,text,voice\n1,Hi.,me.wav"))
    put(bucket, "clips/me.wav", b"sound")
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("a.csv", "id,text,voice\n1,Hi.,clips/me.wav")
        zipped.writestr("clips/me.wav", b"sound")
    table = {"text": ["Hi."], "voice": [{"bytes": b"sound", "path": "x.wav"}]}
    for location, name in [
        (put(bucket, "lists/a.csv.gz", gzip.compress(b"id,text,voice\n1,Hi.,../clips/me.wav")), "../clips/me.wav"),
        (save("b.csv", f"id,text,voice\n1,Hi.,{bucket}/clips/me.wav"), f"{bucket}/clips/me.wav"),
        ("zip://a.csv::" + put(bucket, "all.zip", archive.getvalue()), "clips/me.wav"),
        (put(bucket, "a.parquet", parquet(table)), "x.wav"),
        (
            put(bucket, "b.parquet", parquet(table | {"voice": [{"bytes": None, "path": "clips/me.wav"}]})),
            "clips/me.wav",
        ),
    ]:
        (row,) = rows_of(location)
        assert (row.fingerprint, row.voice_name) == (local.fingerprint, name)
        assert pickle.loads(pickle.dumps(row)).local_request().voice == b"sound"
    (row,) = rows_of(save("c.csv", "id,text\n1,Hi."), voice=f"{bucket}/clips/me.wav")
    assert (row.fingerprint, row.voice_name) == (local.fingerprint, f"{bucket}/clips/me.wav")


def test_a_recording_is_fetched_once_by_each_process(bucket, monkeypatch):
    fetched, read_whole = [], recordings.read_whole
    monkeypatch.setattr(recordings, "read_whole", lambda *given: fetched.append(given) or read_whole(*given))
    put(bucket, "me.wav", b"sound")
    rows = rows_of(put(bucket, "a.csv", "text,voice\n" + "Hi.,me.wav\n" * 5))
    assert {row.local_request().voice for row in rows} == {b"sound"} and len(fetched) == 1
    recordings._contents.clear()  # as on another machine
    assert {row.local_request().voice for row in rows} == {b"sound"} and len(fetched) == 2
    recordings._contents.clear()
    put(bucket, "me.wav", b"other")
    with pytest.raises(JaxAudioError, match="has changed since the job began"):
        rows[0].local_request()
    assert rows_of(f"{bucket}/a.csv")[0].fingerprint != rows[0].fingerprint


def test_a_voice_on_the_hub_comes_from_its_cache(save, monkeypatch):
    monkeypatch.setattr(recordings.hub, "cached", lambda address: address.endswith("@v1") and save("me.wav", b"sound"))
    (row,) = rows_of(save("a.csv", "text,voice\nHi.,hf://owner/repo/me.wav@v1"))
    assert row.local_request().voice == b"sound"


def test_a_models_fingerprint_follows_the_weights_that_it_is_given():
    networks, model = load_networks(TINY), open_model(TINY, weights="f32", rungs=FEW_RUNGS)
    plain = model_fingerprint(model)
    jax.tree.leaves(networks.lm, is_leaf=lambda node: isinstance(node, nnx.Variable))[0][...] += 1
    model.load(networks)
    edited = model_fingerprint(model)
    model.update(load_networks(TINY).lm)
    assert len({plain, edited, model_fingerprint(model)}) == 3
    model.update(networks)
    assert model_fingerprint(model) == edited


def test_a_pipelines_fingerprint_follows_its_language_model_when_another_vae_is_given(tmp_path):
    folder = shutil.copytree(PACKS / "yue2" / "tiny" / "checkpoint", tmp_path / "model")
    fingerprints = set()
    for weights in (b"first", b"second"):
        (folder / "YuE2-3B" / "model.safetensors").write_bytes(weights)
        fingerprints.add(model_fingerprint(open_model(folder, vae=folder / "YuE2-Vae")))
    assert len(fingerprints) == 2


def test_a_score_follows_the_manifests_address(bucket):
    put(bucket, "tune.abc", "X:1\r\n")
    (row,) = rows_of(put(bucket, "a.csv", "style,lyrics,abc_path\nfolk,la,tune.abc"), model="yue2")
    assert (row.request.abc, row.text) == ("X:1\n", "la")


def test_a_web_server_that_sends_only_whole_files(save, tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    save("my #1.wav", b"sound")
    save("a.parquet", parquet({"text": ["Hi."], "voice": ["my #1.wav"]}))
    save("a.csv.gz", gzip.compress(b"text,voice\nHi.,my #1.wav"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            for name in ("a.parquet", "a.csv.gz"):
                assert rows_of(f"{site}/{name}?key=a/secret")[0].local_request().voice == b"sound"
            with pytest.raises(JaxAudioError, match=r"Cannot read .*/none.csv: there is no such file\.$"):
                rows_of(f"{site}/none.csv?key=secret")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "cell",
    [
        *(f"{protocol}://a.wav" for protocol in ("ssh", "dask", "git", "reference", "hdfs", "blockcache")),
        "filecache::memory://b/a.wav",
        "zip://a.wav::dask",
        "memory://b/a.wav::SSH://b",
        "./a.wav::dask://b",
        "../../other/a.wav",
    ],
)
def test_a_cell_reaches_only_stored_bytes(cell):
    with pytest.raises(JaxAudioError, match=r"cannot name the address|leads out of"):
        named_in_cell(folder_of("memory://b/lists/a.csv"), cell)


def test_a_row_is_held_to_those_addresses_and_the_command_is_not(save, bucket):
    address = "simplecache::" + put(bucket, "me.wav", b"sound")
    with pytest.raises(JaxAudioError, match="cannot name the address"):
        rows_of(save("a.csv", f"text,voice\nHi.,{address}"))
    assert rows_of(save("a.txt", "Hi."), voice=address)[0].local_request().voice == b"sound"


def test_the_pool_gives_voices_and_transcripts_to_rows_that_have_none(save, tmp_path, bucket):
    files = {"a.WAV": "a", "a.TXT": "\ufeffWhat was\r\nsaid.\r\n", "sub/b.flac": "b", "notes.txt": "", "x.json": ""}
    for folder in (tmp_path / "pool", bucket):
        for name, content in (files | {"._a.wav": "", ".cache/c.wav": ""}).items():
            put(folder, name, content)
    path = save("a.csv", "id,text,voice\nown,Hi.,me.wav\n" + "".join(f"r{number},Hi.,\n" for number in range(12)))
    own, *rows = rows_of(path, voices=tmp_path / "pool", model="cosyvoice3")
    assert (own.voice_name, own.request.voice_text) == ("me.wav", None)
    drawn = {(row.voice_name, os.path.relpath(row.request.voice, tmp_path), row.request.voice_text) for row in rows}
    assert drawn == {("a.WAV", "pool/a.WAV", "What was said."), ("sub/b.flac", "pool/sub/b.flac", None)}
    assert prints(rows_of(path, voices=bucket, model="cosyvoice3")[1:]) == prints(rows)
    assert {row.request.voice_text for row in rows_of(path, voices=bucket)} == {None}


def test_a_draw_depends_on_the_id_and_seed_and_little_on_the_pool(bucket):
    def draws(seed=0):
        pool = VoicePool(bucket)
        return [pool.draw(seed, str(id)) for id in range(1000)]

    for number in range(9, 0, -1):
        put(bucket, f"{number}.wav", "")
    before = draws()
    assert before[:6] == ["5.wav", "2.wav", "6.wav", "1.wav", "9.wav", "2.wav"]  # stored results depend on these
    assert all(75 < count < 150 for count in collections.Counter(before).values())
    assert sum(map(str.__eq__, before, draws(seed=1))) < 150
    put(bucket, "0.wav", "")
    moved = [after for voice, after in zip(before, draws(), strict=True) if after != voice]
    assert set(moved) == {"0.wav"} and 70 < len(moved) < 130


def test_a_pool_that_cannot_be_used_gets_one_message(save, tmp_path):
    path = save("a.txt", "Hi.")
    for folder, cause in [(tmp_path, "holds no recordings"), (tmp_path / "none", "Cannot read"), (path, "Cannot read")]:
        with pytest.raises(JaxAudioError, match=cause):
            VoicePool(folder)
    voice = save("me.wav", "")
    with pytest.raises(JaxAudioError, match="output is inside"):
        VoicePool(tmp_path, tmp_path / "out")
    with pytest.raises(JaxAudioError, match="output is inside"):
        VoicePool("simplecache::memory://bucket/pool", "memory://bucket/pool/out")
    with pytest.raises(JaxAudioError, match="Leave out --voice"):
        rows_of(path, voices=tmp_path, voice=voice)
    with pytest.raises(JaxAudioError, match="makes songs"):
        rows_of(path, voices=tmp_path, model="yue2")


def test_a_job_runs_from_a_bucket_and_resumes_from_a_disk(tiny, tmp_path, out, bucket):
    tiny.voice().save(tmp_path / "me.safetensors")
    voice = (tmp_path / "me.safetensors").read_bytes()
    rows = [row | {"year": 1999, "clip": None} for row in short_rows(3)]
    rows[0]["clip"] = {"bytes": voice, "path": "own.safetensors"}
    for folder, keep, counts in ((bucket, None, (3, 0)), (tmp_path, "year", (0, 3))):
        put(folder, "pool/me.safetensors", voice)
        manifest = put(folder, "a.parquet", parquet(pa.Table.from_pylist(rows)))
        with warnings.catch_warnings(action="ignore"):
            summary = run_batch(manifest, out, tiny, columns={"voice": "clip"}, keep=keep, voices=f"{folder}/pool")
        assert (summary.made, summary.skipped) == counts, summary.errors
    expected = [("own.safetensors", 1999), ("me.safetensors", 1999), ("me.safetensors", 1999)]
    assert [(record["voice"], record["year"]) for record in records_in(out)] == expected
