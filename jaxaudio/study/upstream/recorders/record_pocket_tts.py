"""Records Pocket TTS's cases from the `pocket-tts` package. Hooks watch its own methods at work."""

import math
import wave
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pocket_tts
import torch
import yaml
from pack_writer import MIN_SNR_DB, PackWriter
from pocket_tts.modules.stateful_module import init_states
from scipy.signal import resample_poly

SENTENCE = "The rain had stopped by noon."
TEXTS = [
    SENTENCE,
    "hello",
    "She said “wait”; it’s 3.5 miles – isn’t it? Ça va,  très bien:\n(über) 你好",
    "We walked along the river for most of the morning, past the mill and the old stone bridge, over the fields where "
    "the cattle stood in the wet grass, and up the long hill to the church. Nobody spoke! Then it began to snow...",
]
FORCED_FRAMES = 40  # longer than Mimi's window
NUDGE = 1e-5  # about ten times what float32's rounding does to one step
EOS_MARGIN = 0.05
Seen = dict[str, list[Any]]


def load(pack: PackWriter) -> Any:
    files = {role: str(pack.checkpoint / name) for role, name in pack.settings["files"].items()}
    source = files.get("config") or Path(pocket_tts.__file__).parent / "config" / f"{pack.settings['variant']}.yaml"
    config = yaml.safe_load(Path(source).read_text(encoding="utf-8-sig"))
    config |= {"weights_path": str(pack.checkpoint / "model.safetensors"), "weights_path_without_voice_cloning": None}
    config["flow_lm"]["lookup_table"]["tokenizer_path"] = files["tokenizer"]
    config["flow_lm"]["dtype"] = config["mimi"]["dtype"] = "float32"
    (pack.scratch / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return pocket_tts.TTSModel.load_model(config=pack.scratch / "config.yaml", sampler_decode_steps=1)


@contextmanager
def watched(tts: Any, noise: np.ndarray) -> Iterator[list[Seen]]:
    """Yields what each step of each chunk made. Step i of chunk c starts from `noise[c, i]`, at unit variance."""
    chunks: list[Seen] = []
    is_reading = False  # the call that reads the text also draws, and its result is thrown away

    def on_text(_: Any, arguments: Any) -> None:
        nonlocal is_reading
        if is_reading := arguments[0].numel() > 0:
            chunks.append(defaultdict(list))

    def keep(**values: Any) -> None:
        if not is_reading:
            for name, value in values.items():
                chunks[-1][name].append(value.numpy().copy())

    def draw(tensor: Any, mean: float, std: float) -> None:
        tensor.copy_(torch.from_numpy(noise[len(chunks) - 1, len(chunks[-1]["x0"])]) * std + mean)
        keep(x0=tensor[0])

    lm = tts.flow_lm
    with ExitStack() as stack:
        for hook in (
            lm.conditioner.register_forward_pre_hook(on_text),
            lm.out_eos.register_forward_hook(lambda _, given, out: keep(hidden=given[0][0], eos_logit=out[0, 0])),
            lm.register_forward_hook(lambda _, given, out: keep(latents=out[0][0])),
            tts.mimi.quantizer.register_forward_pre_hook(lambda _, given: chunks[-1]["calls"].append(given[0].size(2))),
        ):
            stack.enter_context(hook)
        stack.enter_context(mock.patch("torch.nn.init.normal_", draw))
        yield chunks


def chunks_of(tts: Any, text: str, **settings: Any) -> list[dict[str, Any]]:
    """What `generate_audio_stream` would go on to speak."""
    with mock.patch.object(tts, "_generate_audio_stream_short_text", return_value=()) as speak:
        list(tts.generate_audio_stream({}, text, **settings))
    chunks = []
    for call in speak.call_args_list:
        words, tail = call.kwargs["text_to_generate"], call.kwargs["frames_after_eos"]
        tokens = tts.flow_lm.conditioner.prepare(words)[0].tolist()
        chunks.append({"text": words, "tokens": tokens, "tail": tail, "most": tts._estimate_max_gen_len(len(tokens))})
    return chunks


def record_text(pack: PackWriter, tts: Any) -> None:
    tokenizer = tts.flow_lm.conditioner.tokenizer
    encoded = [tokenizer.encode(text) for text in TEXTS]
    outputs = {
        "token_count": [len(ids) for ids in encoded],
        "tokens": np.concatenate(encoded),
        "decoded": [tokenizer.decode(ids) for ids in encoded],
    }
    pack.add("tokenize", "tokenize", {"text": TEXTS}, outputs)
    split = [chunks_of(tts, text) for text in TEXTS]
    chunks = [chunk for own in split for chunk in own]
    outputs = {
        "chunk_count": [len(own) for own in split],
        "chunks": [chunk["text"] for chunk in chunks],
        "token_count": [len(chunk["tokens"]) for chunk in chunks],
        "frames_after_eos": [chunk["tail"] for chunk in chunks],
        "max_frames": [chunk["most"] for chunk in chunks],
        "tokens": np.concatenate([chunk["tokens"] for chunk in chunks]),
    }
    pack.add("text", "text", {"text": TEXTS}, outputs)


def cache_of(state: dict[str, Any]) -> dict[str, Any]:
    layers = [state[f"transformer.layers.{layer}.self_attn"] for layer in range(len(state))]
    offset = int(layers[0]["offset"])
    return {"cache": torch.stack([layer["cache"][:, 0, :offset] for layer in layers]).float(), "offset": offset}


def new_noise(tts: Any, seed: int, chunks: int, frames: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((chunks, frames, tts.flow_lm.ldim), np.float32)


def generated(tts: Any, voice: Any, text: str, noise: np.ndarray, **settings: Any) -> dict[str, Any]:
    with watched(tts, noise) as chunks:
        audio = tts.generate_audio(voice, text, **settings)
    frames = [sum(chunk["calls"]) for chunk in chunks]
    outputs = {"frames": frames, "audio": audio.numpy()}
    for name in ("latents", "eos_logit"):
        outputs[name] = np.concatenate([chunk[name][:count] for chunk, count in zip(chunks, frames, strict=True)])
    return outputs


def is_steady(tts: Any, outputs: dict[str, Any], nudged: dict[str, Any]) -> bool:
    """Whether rounding can neither move the end nor grow to the threshold."""
    if outputs["frames"] != nudged["frames"] or np.abs(outputs["eos_logit"] - tts.eos_threshold).min() < EOS_MARGIN:
        return False
    return all(
        np.linalg.norm(nudged[name] - outputs[name]) <= np.linalg.norm(outputs[name]) * 10 ** (-MIN_SNR_DB / 20)
        for name in ("latents", "eos_logit", "audio")
    )


def record_generate(pack: PackWriter, tts: Any, voice: Any) -> dict[str, Any]:
    """Each latent is fed back, so errors can grow. Returns a spoken sentence, for the other cases to use."""
    params = {"voice": pack.settings["voice"]}
    text, settings = f"{SENTENCE} Yes.", {"max_tokens": len(chunks_of(tts, SENTENCE)[0]["tokens"])}
    chunks = chunks_of(tts, text, **settings)
    noise = new_noise(tts, 0, len(chunks), max(chunk["most"] for chunk in chunks))
    with mock.patch.object(tts, "eos_threshold", -1e4):  # each chunk ends as early as it may, before errors grow
        outputs = generated(tts, voice, text, noise, **settings)
        params_used = params | settings | {"eos_threshold": tts.eos_threshold}
    pack.add("generate_opening", "generate", {"text": text, "noise": noise}, outputs, params_used)
    chunks = chunks_of(tts, SENTENCE)
    for seed in range(1, 4):
        noise = new_noise(tts, seed, len(chunks), max(chunk["most"] for chunk in chunks))
        outputs = generated(tts, voice, SENTENCE, noise)
        nudge = NUDGE * new_noise(tts, 0, *noise.shape[:2])
        if is_steady(tts, outputs, generated(tts, voice, SENTENCE, noise + nudge)):
            pack.add("generate_sentence", "generate", {"text": SENTENCE, "noise": noise}, outputs, params)
            break
    return outputs


def record_cloning(pack: PackWriter, tts: Any, speech: np.ndarray) -> Any:
    """Returns the voice's rows [frames, width]."""
    speech = speech[: 2 * tts.sample_rate + 77]
    speech = speech - speech.mean()  # jaxaudio removes a large DC offset, and upstream keeps it
    speech *= 0.7 / np.abs(speech).max()
    latents = tts.mimi.encode_to_latent(torch.from_numpy(speech)[None, None])
    pack.add("mimi_encode", "mimi_encode", {"audio": speech}, {"latents": latents[0]})
    rate, path = 44_100, pack.scratch / "recording.wav"
    pcm = (resample_poly(speech, rate, tts.sample_rate)[:, None] * [32_767, 20_000]).clip(-32_768, 32_767)
    pcm = pcm.astype(np.int16)
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())
    with mock.patch.object(tts, "_encode_audio", wraps=tts._encode_audio) as encode:
        state = tts.get_state_for_audio_prompt(path)
    (heard,) = encode.call_args.args
    rows = tts._encode_audio(heard)[0]
    outputs = {"audio": heard[0, 0], "prompt": rows, **cache_of(state)}
    pack.add("voice", "voice", {"pcm": pcm}, outputs, {"sample_rate": rate})
    return rows


def forced(tts: Any, rows: Any, tokens: Any, latents: Any) -> Seen:
    with mock.patch.object(tts, "_encode_audio", return_value=rows[None]):
        state = tts.get_state_for_audio_prompt(torch.ones(1, tts.sample_rate))
    tts._expand_kv_cache(state, tts._flow_lm_current_end(state) + len(tokens) + len(latents) + 1)
    with watched(tts, new_noise(tts, 0, 1, len(latents) + 1)) as chunks:
        tts._run_flow_lm_and_increment_step(state, text_tokens=tokens[None])
        for latent in [torch.full_like(latents[0], math.nan), *latents]:  # NaN asks for the first step
            tts._run_flow_lm_and_increment_step(state, backbone_input_latents=latent[None, None])
    return chunks[0]


def record_networks(pack: PackWriter, tts: Any, spoken: dict[str, Any]) -> None:
    lm = tts.flow_lm
    latents = torch.from_numpy(np.resize(spoken["latents"], (FORCED_FRAMES, lm.ldim)))
    tokens = torch.tensor(chunks_of(tts, SENTENCE)[0]["tokens"])
    can_clone = any(weight.any() for weight in tts.mimi.encoder.parameters())  # the open weights have zeros there
    rows = record_cloning(pack, tts, spoken["audio"]) if can_clone else lm.conditioner(tokens)
    for steps in (1, 3):
        with mock.patch.object(tts, "sampler_decode_steps", steps):
            seen = forced(tts, rows, tokens, latents)
        if steps == 1:
            inputs = {"prompt": rows, "tokens": tokens, "latents": latents}
            pack.add("lm", "lm", inputs, {name: seen[name] for name in ("hidden", "eos_logit")})
        inputs = {name: seen[name] for name in ("hidden", "x0")}
        pack.add(f"head_{steps}", "head", inputs, {"latents": seen["latents"]}, {"steps": steps})
    scaled = latents * lm.emb_std + lm.emb_mean
    positions = len(scaled) * round(tts.mimi.encoder_frame_rate / tts.mimi.frame_rate)
    audio = tts.mimi.decode_from_latent(scaled[None], init_states(tts.mimi, 1, positions))
    pack.add("mimi_decode", "mimi_decode", {"latents": scaled}, {"audio": audio[0, 0]})


def main() -> None:
    pack = PackWriter()
    tts = load(pack)
    record_text(pack, tts)
    voice = tts.get_state_for_audio_prompt(pack.checkpoint / pack.settings["files"]["voice"], truncate=True)
    pack.add("voice_file", "voice_file", {}, cache_of(voice), {"voice": pack.settings["voice"]})
    record_networks(pack, tts, record_generate(pack, tts, voice))
    beside = [str(Path(pocket_tts.__file__).parents[1])]  # a checkout has no metadata of its own
    versions = [found.version for found in metadata.distributions(name="pocket-tts", path=beside)]
    pack.finish(" ".join(["pocket-tts", *versions]))


if __name__ == "__main__":
    main()
