"""Columns that go by the user's names, and those that are kept."""

import datetime
import io
import json
import warnings
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.batch.input import manifest as manifests
from jaxaudio.batch.input.columns import RESERVED
from jaxaudio.batch.input.kept import InferredTypes
from jaxaudio.batch.input.manifest import Manifest
from tests.batch.manifests import FIELDS, parquet, prints, rows_of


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


def test_a_named_key_is_looked_for_before_any_row_is_given(save, monkeypatch):
    monkeypatch.setattr(manifests, "CHECKED_ROWS", 2)
    path = save("a.jsonl", '{"text": "Hi."}\n' * 5 + '{"text": "Hi.", "clip": "me.wav"}')
    assert [row.voice_name for row in rows_of(path, "voice=clip")] == [None] * 5 + ["me.wav"]
    with pytest.raises(JaxAudioError, match="no column clp"):
        Manifest(path, "voice=clp").read(FIELDS)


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
