"""A manifest as Parquet, gzip or a pipe: the same rows, in constant memory, and one message for damage."""

import collections
import functools
import gzip
import hashlib
import io
import os
import tracemalloc
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxaudio import JaxAudioError
from jaxaudio.batch import run_batch
from jaxaudio.batch.input import manifest as manifests
from jaxaudio.batch.input.columns import Entry
from jaxaudio.batch.input.manifest import Manifest
from tests.batch.manifests import FIELDS, model_named, parquet, prints, rows_of

CLEAN = "id,text,speed,seed\n1,Hello.,1.5,7\n2,Café.,,\n"


def read_through(manifest):
    collections.deque(manifest.read(FIELDS), 0)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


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


def test_an_id_may_be_a_whole_number_written_as_a_float(save):
    for path in (
        save("a.jsonl", '{"id": 7.0, "text": "Hi."}'),
        save("a.parquet", parquet({"id": [7.0], "text": ["Hi."]})),
    ):
        assert prints(rows_of(path)) == prints(rows_of(save("a.csv", "id,text\n7,Hi.")))
    for id in ("7.5", "1e300", "true"):
        with pytest.raises(JaxAudioError, match="id must be text or a whole number"):
            rows_of(save("a.jsonl", f'{{"id": {id}, "text": "Hi."}}'))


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
