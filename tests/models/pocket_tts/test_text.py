import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio.models.registry import open_model
from tests.support import PACKS, SENTENCES

chunker = open_model(PACKS / "pocket_tts" / "full").chunker


@given(st.lists(st.sampled_from(SENTENCES), min_size=1, max_size=12), st.integers(30, 80))
def test_on_plain_sentences_the_two_rules_agree(sentences, budget):
    text = " ".join(sentences)
    assert chunker.chunks(text, budget) == chunker.chunks(text, budget, "upstream")


@pytest.mark.parametrize(
    "text", ["we packed the van, " * 20, "the boat drifts on " * 60, "雨停了，我们沿着河边慢慢走，" * 30]
)
def test_every_chunk_is_within_budget_as_the_model_reads_it(text):
    chunks = chunker.chunks(text)
    assert max(len(chunk.tokens) for chunk in chunks) <= 50
    spoken = "".join(chunk.text for chunk in chunks).lower()
    assert list(filter(str.isalnum, spoken)) == list(filter(str.isalnum, text))
