import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.text import Tokenizer
from tests.models.yue2.support import TINY, short_song

BASIC = {"style": "folk", "lyrics": "la"}
TOKENIZER = Tokenizer.read(TINY / "checkpoint" / "YuE2-3B" / "qwen.tiktoken", may_be_short=True)


def test_upstreams_keys_and_a_score_saved_on_windows(tmp_path):
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores" / "a.abc").write_bytes(b"\xef\xbb\xbfX:1\r\nK:G\r\n")
    expected = SongRequest("folk", "la", abc="X:1\nK:G\n")
    mapping = {"tags": "folk", "lyrics": "la", "abc_path": "scores\\a.abc", "lang": "en", "cfg_scale": None}
    assert SongRequest.from_json(mapping | {"prompt": expected.prompt}, tmp_path) == expected


def test_json_round_trip():
    request = short_song(semantic_sampling={"top_k": 3}, stop_after="plan")
    assert SongRequest.from_json(json.loads(json.dumps(request.to_json())), None) == request


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lyrics": None}, "needs lyrics"),
        ({"lyrics": ["la"]}, "must be a string"),
        ({"lyrics": "\ud800"}, "not valid Unicode"),
        ({"lyrics": "a" * 200_001}, "over the limit"),
        ({"tags": "jazz"}, "the two differ"),
        ({"tempo": 90}, "no key tempo"),
        ({"abc_path": "a.abc"}, "cannot be used here"),
        ({"abc": " \n"}, "blank"),
        ({"abc": "X:1", "cot": "off"}, "no score"),
        ({"prompt": "other"}, "prompt is not"),
        ({"id": "../up"}, "id must be"),
        ({"seed": -1}, "seed must be"),
        ({"cfg_scale": float("nan")}, "cfg_scale must be"),
        ({"abc_sampling": {"top_p": 0}}, "abc_sampling.top_p"),
        ({"semantic_sampling": {"topk": 3}}, "one of temperature"),
        ({"stop_after": "score"}, "one of plan, semantic, latents"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(JaxAudioError, match=message):
        SongRequest.from_json(BASIC | change, None)


@given(st.lists(st.sampled_from(["the", "rain", "in", "n", "aa", "ing", "light", "over", "灯火"]), min_size=1))
def test_merging_with_a_heap_equals_the_plain_rule(words):
    piece, ranks = "".join(words).encode(), TOKENIZER._ranks
    parts = [piece] if piece in ranks else [bytes([value]) for value in piece]
    while pairs := [(ranks[a + b], i) for i, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]:
        index = min(pairs)[1]
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    ids = TOKENIZER.encode(piece.decode())
    assert ids.tolist() == [ranks[part] for part in parts]
    assert TOKENIZER.decode(ids) == piece.decode()
