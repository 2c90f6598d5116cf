"""What CosyVoice3's recorder lets upstream's loader see of a config."""

import pytest

from jaxaudio.study.upstream.recorders.cosyvoice3_loading import inference_config
from tests.support import PACKS

CONFIG = (PACKS / "cosyvoice3" / "full" / "checkpoint" / "cosyvoice3.yaml").read_text(encoding="utf-8")


def test_the_model_stays_and_other_calls_go():
    kept = inference_config(CONFIG + "\nextra: !apply:builtins.print [hello]\n")
    assert "cosyvoice.flow.DiT.dit.DiT" in kept and "<chunk_size> * <token_mel_ratio>" in kept
    assert not any(word in kept for word in ("apply", "discriminator", "dataset"))


@pytest.mark.parametrize(
    "value",
    ["!apply:builtins.print [hello]", "!include:other.yaml", "!ref <llm.forward>", "!!python/name:builtins.print"],
)
def test_a_model_entry_that_names_other_code_is_refused(value):
    with pytest.raises(ValueError, match="Upstream would run it"):
        inference_config(CONFIG.replace("top_p: 0.8", f"top_p: {value}"))
