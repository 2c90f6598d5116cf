"""Pocket TTS for `verify`: the packs' cases and the teacher-forced stages, on the programs that `generate` uses."""

import importlib.util
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import yaml

from jaxaudio.audio.clips import read_clip
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_text
from jaxaudio.models.checks import (
    Arrays,
    ForcedStage,
    Outputs,
    PackStage,
    Pairs,
    Params,
    Sample,
    Study,
    Unavailable,
    decoded,
    prefilled,
    run_on,
)
from jaxaudio.models.pocket_tts.decoding import Noise, Rules, Utterance
from jaxaudio.models.pocket_tts.model import PocketTTS
from jaxaudio.models.pocket_tts.networks import StoredHead
from jaxaudio.models.pocket_tts.recipe import Piece
from jaxaudio.models.pocket_tts.voices import MAX_SECONDS, prompt_audio
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.batching import BatchStage
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import stacked
from jaxaudio.runtime.stages import Steps, result
from jaxaudio.weights.checkpoint import Synthetic


def _tokenize(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    tokenizer = model.chunker.tokenizer
    encoded = [tokenizer.encode(str(text)) for text in inputs["text"]]
    return {
        "token_count": [len(ids) for ids in encoded],
        "tokens": [token for ids in encoded for token in ids],
        "decoded": [tokenizer.decode(ids) for ids in encoded],
    }


def _text(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    chunks, counts = [], []
    for text in inputs["text"]:
        try:
            own = model.chunker.chunks(str(text), params.get("max_tokens"), "upstream")
        except JaxAudioError:
            own = []
        chunks += own
        counts.append(len(own))
    return {
        "chunk_count": counts,
        "chunks": [chunk.text for chunk in chunks],
        "token_count": [len(chunk.tokens) for chunk in chunks],
        "frames_after_eos": [chunk.frames_after_eos for chunk in chunks],
        "max_frames": [chunk.max_frames for chunk in chunks],
        "tokens": [token for chunk in chunks for token in chunk.tokens],
    }


def _lm(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    decoder, forced = model.recipe.decoder, inputs["latents"]
    rules = Rules(len(forced) + 1, 0, math.inf, 1)
    utterance = Utterance(model.cloner.voice_from_rows(inputs["prompt"]), list(inputs["tokens"]), rules, np.zeros)
    state = prefilled(decoder, [utterance], 1, utterance.length + rules.max_frames)
    hidden, logits = [], []
    for latent in [None, *forced]:
        if latent is not None:
            state = state._replace(latent=latent[None])
        state, frames = decoder.speak(state, np.zeros((1, 1, forced.shape[1]), np.float32), looped=decoder.is_looped(1))
        hidden.append(np.array(state.hidden)[0])
        logits.append(np.asarray(frames.eos_logits)[0, 0])
    return {"hidden": hidden, "eos_logit": logits}


def _sampled(head: StoredHead, hidden: Any, noise: Any, counts: Any, looped: bool) -> Any:
    return (
        head.many_steps(hidden, noise, counts) if looped else head.one_step(hidden, noise, head.embed_time(0, counts))
    )


def _head(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    steps, program = params.get("steps", 1), model.programs.once("head", _sampled, "lm", lambda lm: lm.head)
    looped, counts = steps > 1 and model.recipe.decoder.is_looped(steps), np.full(len(inputs["x0"]), steps, np.int32)
    return {"latents": program(inputs["hidden"], inputs["x0"], counts, looped=looped)}


def _mimi_encode(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    return {"latents": model.cloner.encode(inputs["audio"])[0]}


def _mimi_decode(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    """Each of the case's calls is made of whole rungs, or of single frames where none fits."""
    codec, latents = model.recipe.codec, inputs["latents"]
    states, parts, done = codec.blank_states(size=model.batch_size), [], 0
    for end in np.cumsum(params.get("frames_per_call", [len(latents)])):
        while done < end:
            count = max((rung for rung in codec.frames if rung <= end - done), default=1)
            piece = latents[None, done : done + count]
            states, (samples, _) = codec.program(states, np.zeros(1, np.int32), piece, np.array([done], np.int32))
            parts.append(np.asarray(samples)[0])
            done += count
    return {"audio": np.concatenate(parts)}


def _voice(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    clip = Audio(inputs["pcm"].astype(np.float32) / 32768, params.get("sample_rate", model.sample_rate))
    audio = prompt_audio(read_clip(clip, MAX_SECONDS), model.sample_rate)
    _, rows = model.cloner.encode(audio)
    voice = model.cloner.voice_from_rows(rows)
    return {"audio": audio, "prompt": rows, "cache": voice.cache, "offset": voice.length}


def _voice_file(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    voice = model.read_voice(model.checkpoint.file(params["voice"]))
    return {"cache": voice.cache, "offset": voice.length}


def _given_noise(draws: np.ndarray) -> Callable[[int, float], Noise]:
    return lambda chunk, temperature: lambda frames: draws[chunk, :frames] * np.float32(math.sqrt(temperature))


def _generate(model: PocketTTS, params: Params, inputs: Arrays) -> dict[str, Any]:
    settings = {name: value for name, value in params.items() if name in model.settings}
    request = SpeechRequest(
        str(inputs["text"]), voice=model.checkpoint.file(params["voice"]), split="upstream", **settings
    )
    job = model.prepare(request, noise=_given_noise(inputs["noise"]))
    utterances = list(job.segments.contents)
    job.segments.contents = iter(utterances)
    (audio,) = model.engine.run([job])
    return {
        "frames": [utterance.frames for utterance in utterances],
        "eos_step": [utterance.eos_frame for utterance in utterances],
        "latents": np.concatenate([utterance.latents[: utterance.frames] for utterance in utterances]),
        "eos_logit": np.concatenate([utterance.eos_logits[: utterance.frames] for utterance in utterances]),
        "audio": audio.samples,
    }


PACK_STAGES: dict[str, PackStage] = {
    "tokenize": _tokenize,
    "text": _text,
    "lm": _lm,
    "head": _head,
    "mimi_encode": _mimi_encode,
    "mimi_decode": _mimi_decode,
    "voice": _voice,
    "voice_file": _voice_file,
    "generate": _generate,
}


def _config(model: PocketTTS, package: Any, folder: Path) -> Path:
    """For a published model it is the package's own config, so that a mistake in our catalogue shows too."""
    checkpoint, (weight_file,) = model.checkpoint, model.contents()[1]
    own = [checkpoint.file(name) for name in model.layout.config_files if name.lower().endswith((".yaml", ".yml"))]
    source = own[0] if own else Path(package.__file__).parent / "config" / f"{checkpoint.variant or 'english'}.yaml"
    if not source.is_file():
        raise Unavailable(f"this release of the pocket-tts package has no config {source.stem}")
    weights = checkpoint.find(weight_file)
    if weights is None:  # a pack or a conversion
        tensors, weights = checkpoint.tensors(weight_file), folder / "model.safetensors"
        values = {name: np.ascontiguousarray(tensors.read(name), np.float32) for name in tensors.shapes}
        safetensors.numpy.save_file(values, weights)
    config = yaml.safe_load(read_text(source)) | {"weights_path": str(weights)}
    config.pop("weights_path_without_voice_cloning", None)
    tokenizer = checkpoint.file(model.config.flow_lm.lookup_table.tokenizer_path)
    config["flow_lm"]["lookup_table"]["tokenizer_path"] = str(tokenizer)
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return folder / "config.yaml"


def _official_voice(model: PocketTTS, folder: Path) -> Path:
    name = model.layout.voices[model.voice_names()[0]]
    path = folder / "voice.safetensors"  # the package goes by the ending, which a file in the hub's cache may lack
    if ".safetensors" in name:
        path.write_bytes(model.checkpoint.file(name).read_bytes())
    else:
        model.voice().save(path)
    return path


def _calls_of(module: Any) -> list[tuple[Any, Any]]:
    """A list that gains the arguments and the result of each call."""
    calls: list[tuple[Any, Any]] = []
    module.register_forward_hook(lambda _, arguments, result: calls.append((arguments, result)))
    return calls


def official_sample(model: PocketTTS, text: str, seed: int) -> tuple[Sample, Pairs]:
    """The package's sample of a text of one chunk, and its tokens and cloned voice beside ours."""
    if isinstance(model.checkpoint, Synthetic):
        raise Unavailable("a synthetic model has no files for the pocket-tts package to read")
    if importlib.util.find_spec("pocket_tts") is None:
        raise Unavailable("it needs `pip install pocket-tts`")
    package, torch = importlib.import_module("pocket_tts"), importlib.import_module("torch")
    with tempfile.TemporaryDirectory() as name, torch.random.fork_rng([]):
        folder = Path(name)
        official = package.TTSModel.load_model(config=_config(model, package, folder), sampler_decode_steps=1)
        state, network = official.get_state_for_audio_prompt(_official_voice(model, folder)), official.flow_lm
        texts, heads, ends, frames = map(_calls_of, (network.conditioner, network.flow_net, network.out_eos, network))
        torch.manual_seed(seed)
        audio = official.generate_audio(state, text)
        spoken = slice(1, 1 + len(audio) // model.config.mimi.frame_samples)  # the first call reads the text
        tokens = texts[0][0][0].numpy()[0]
        latents = np.concatenate([result[0].numpy() for _, result in frames[spoken]])
        sample = {
            "voice": model.voice(),
            "tokens": tokens,
            "steps": 1,
            "noise": np.concatenate([arguments[-1].numpy() for arguments, _ in heads[spoken]]),
            "forced": latents,
            "latents": latents,
            "eos_logit": np.array([result.item() for _, result in ends[spoken]]),
            "audio": audio.numpy(),
        }
        pairs = {"tokens": (tokens, np.array(model.chunker.chunks(text, None, "upstream")[0].tokens))}
        if model.can_clone():  # the open weights have none
            ours = model.read_voice(Audio(sample["audio"], model.sample_rate))
            package.export_model_state(official.get_state_for_audio_prompt(audio[None]), folder / "clone.safetensors")
            pairs["cloned voice"] = model.read_voice(folder / "clone.safetensors").cache, ours.cache
    return sample, pairs


def _example(model: PocketTTS, text: str, seed: int, seconds: float) -> SpeechRequest:
    return SpeechRequest(text, seed=seed, force_seconds=seconds)


def _sample(model: PocketTTS, request: SpeechRequest) -> Sample:
    """Of the text's first chunk."""
    request = replace(request.seeded(), voice=model.voice(request.voice))
    spoken = decoded(model.recipe.decoder, next(model.prepare(request).segments.contents))
    return {
        "request": request,
        "voice": spoken.voice,
        "tokens": spoken.tokens,
        "steps": spoken.rules.steps,
        "noise": spoken.draws[: spoken.frames].astype(np.float32),
        "forced": spoken.latents[: spoken.frames],
    }


def _language(model: PocketTTS, samples: list[Sample]) -> list[Outputs]:
    decoder, rows = model.recipe.decoder, model.ladders["batch"].fit(len(samples))
    counts = [len(sample["forced"]) for sample in samples]
    utterances = [
        Utterance(sample["voice"], sample["tokens"], Rules(count, 0, math.inf, sample["steps"]), np.zeros)
        for sample, count in zip(samples, counts, strict=True)
    ]
    length = max(utterance.length + utterance.steps_left for utterance in utterances)
    noise, forced = (stacked((sample[key] for sample in samples), rows, max(counts)) for key in ("noise", "forced"))
    looped = decoder.is_looped(max(sample["steps"] for sample in samples))
    state, steps = prefilled(decoder, utterances, rows, length), []
    for frame in range(max(counts)):
        state, made = decoder.speak(state, noise[None, :, frame], looped=looped)
        steps.append((np.asarray(made.latents), np.asarray(made.eos_logits)))
        state = state._replace(latent=forced[:, frame].copy())
    latents, eos_logits = (np.concatenate(column, axis=1) for column in zip(*steps, strict=True))
    return [{"latents": latents[row, :count], "eos_logit": eos_logits[row, :count]} for row, count in enumerate(counts)]


def _codec(model: PocketTTS, samples: list[Sample]) -> list[Outputs]:
    codec = model.recipe.codec
    stage = BatchStage(codec, len(samples), Usage())

    def audio(latents: np.ndarray) -> Steps[Outputs]:
        room = codec.room_for(len(latents))
        with stage.lane() as lane:
            for start, count, _ in codec.frames.pieces(len(latents)):
                yield from result(stage.submit(Piece(latents[start : start + count], start, room, slice(0, 0)), lane))
        return {"audio": room}

    return run_on(stage, (audio(sample["latents"]) for sample in samples))


def _streamed(model: PocketTTS, sample: Sample) -> Pairs:
    """A stream decodes with the same programs, so it samples the same latents; the codec takes them in other pieces."""
    request = sample["request"]
    (whole,) = model.engine.run([model.prepare(request)])
    return {"codec": (whole.samples, np.concatenate(list(model.engine.stream(model.prepare(request, stream=True)))))}


def _official(model: PocketTTS, text: str, seed: int) -> Pairs:
    sample, pairs = official_sample(model, text, seed)
    ours = _language(model, [sample])[0] | _codec(model, [sample])[0]
    return pairs | {
        "latents": (sample["latents"], ours["latents"]),
        "eos_logit": (sample["eos_logit"], ours["eos_logit"]),
        "audio": (sample["audio"], ours["audio"]),
    }


STUDY = Study(
    example=_example,
    sample=_sample,
    stages={"language": ForcedStage(_language), "codec": ForcedStage(_codec, follows=True, is_codec=True)},
    streamed=_streamed,
    peers={"official": _official},
)
