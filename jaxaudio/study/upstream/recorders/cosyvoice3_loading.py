"""Opening a checkpoint with upstream's CosyVoice3 class, offline, and without running what its config names."""

import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

MARKER = "<|endofprompt|>"
_PUBLISHED_MARKER_ID = 151646
_TRANSFORMERS = "4.51."
_NEEDED = {"llm", "flow", "hift", "get_tokenizer", "feat_extractor"}
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "int", "float", "str", "seq", "map")}
_MODEL_TAGS = {
    "!new:cosyvoice.llm.llm.CosyVoice3LM",
    "!new:cosyvoice.llm.llm.Qwen2Encoder",
    "!name:cosyvoice.utils.common.ras_sampling",
    "!new:cosyvoice.flow.flow.CausalMaskedDiffWithDiT",
    "!new:cosyvoice.transformer.upsample_encoder.PreLookaheadLayer",
    "!new:cosyvoice.flow.flow_matching.CausalConditionalCFM",
    "!new:omegaconf.DictConfig",
    "!new:cosyvoice.flow.DiT.dit.DiT",
    "!new:cosyvoice.hifigan.generator.CausalHiFTGenerator",
    "!new:cosyvoice.hifigan.f0_predictor.CausalConvRNNF0Predictor",
    "!name:cosyvoice.tokenizer.tokenizer.get_qwen_tokenizer",
    "!name:matcha.utils.audio.mel_spectrogram",
}


def _check(node: Any, seen: set[int]) -> None:
    if id(node) in seen:
        return
    seen.add(id(node))
    is_scalar = isinstance(node, yaml.ScalarNode)
    is_reference = node.tag == "!ref" and is_scalar and re.fullmatch(r"<\w+>( *\* *<\w+>)?", node.value)
    if not is_reference and node.tag not in _PLAIN_TAGS | _MODEL_TAGS:
        raise ValueError(f"cosyvoice3.yaml has {node.tag} on line {node.start_mark.line + 1}. Upstream would run it.")
    for child in [] if is_scalar else node.value:
        for part in child if isinstance(child, tuple) else [child]:
            _check(part, seen)


def inference_config(text: str) -> str:
    """Upstream's loader calls whatever a tag names. So training entries go, and the rest may name only the model."""
    root: Any = yaml.compose(text, yaml.SafeLoader)
    root.value = [
        (key, value)
        for key, value in root.value
        if key.value in _NEEDED or (isinstance(value, yaml.ScalarNode) and not value.tag.startswith(("!n", "!apply")))
    ]
    _check(root, set())
    return yaml.serialize(root)


def open_upstream(folder: Path) -> Any:
    import torch
    import transformers

    if not transformers.__version__.startswith(_TRANSFORMERS):
        raise RuntimeError(
            f"Upstream pins transformers 4.51.3, and this is {transformers.__version__}. Newer versions misread its "
            "attention mask. Install its requirements.txt."
        )
    # Its optional normalisers download their rules, and would make the text ids depend on what is installed.
    sys.modules.update(wetext=None, ttsfrd=None)  # type: ignore[call-overload]
    from cosyvoice.cli import cosyvoice as entry

    def empty_qwen(path: str) -> Any:
        """`llm.pt` replaces all of Qwen's own weights. Untied, its unused head cannot overwrite the embedding."""
        config = transformers.Qwen2Config.from_pretrained(path, tie_word_embeddings=False)
        return transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.float32, trust_remote_code=False)

    load = entry.load_hyperpyyaml
    with (
        mock.patch.object(entry, "load_hyperpyyaml", lambda file, **more: load(inference_config(file.read()), **more)),
        mock.patch.object(transformers.Qwen2ForCausalLM, "from_pretrained", empty_qwen),
    ):
        upstream = entry.CosyVoice3(str(folder))
    [marker] = upstream.frontend.tokenizer.encode(MARKER)
    if marker != _PUBLISHED_MARKER_ID:  # upstream asserts that this very id is in the text, whatever the tokenizer
        contains = torch.Tensor.__contains__
        torch.Tensor.__contains__ = lambda ids, wanted: contains(  # type: ignore[method-assign, assignment]
            ids, marker if wanted == _PUBLISHED_MARKER_ID else wanted
        )
    return upstream
