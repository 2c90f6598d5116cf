import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio.tables import BadQuotes, find_header, find_separator, split_row


@given(st.lists(st.text('a ,;\t"\n|', max_size=6), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_a_row_that_the_csv_module_writes_is_read_back(cells, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([cells, ["next"]])
    file.seek(0)
    assert split_row(next(file), separator, file) == [cell.strip() for cell in cells]
    assert list(file) == ["next\n"]


@pytest.mark.parametrize(("line", "cause"), [('a,"b\n', "not closed"), ('"a" b,c\n', "closing mark")])
def test_bad_quotation_marks_are_refused(line, cause):
    with pytest.raises(BadQuotes, match=cause):
        split_row(line, ",")


def test_the_separator_is_the_one_that_splits_lines_evenly():
    assert find_separator(["a;Oh, no, no", "b;Yes, yes", '"c,d";No']) == ";"


@pytest.mark.parametrize(
    ("table", "position"),
    [
        ("Text,,\n,,\nid,text,voice\n", 2),
        ("Lines, text, March\nid;text\n", 1),
        ('id,text\na,"images, text, voice, speed"\n', 0),
        ('text,notes\n"One\nid,text,voice\nthree",x\n', 0),
        ("name\ttext\na\timages, text, voice, speed\n", 0),
        ("text\nWe test images, text, voice, speed, and more.\n", 0),
        ("Hello.\nWe test images, text, voice, speed, and more.\n", None),
        ("a1\tword\na2\tline\na3\ttext\n", None),
    ],
)
def test_a_row_that_holds_names_of_columns_is_not_the_header(table, position):
    def count_known(cells):
        names = {cell.lower() for cell in cells}
        return len(names & {"id", "text", "voice", "speed"}) * ("text" in names)

    header = find_header(table.splitlines(keepends=True), count_known)
    assert (header and header.position) == position
