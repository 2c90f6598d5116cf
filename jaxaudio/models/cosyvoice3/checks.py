"""CosyVoice3 for `verify`, on the programs that speech uses. Packs hold mels as [mel, frames]."""

import copy
import hashlib
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.audio.features import kaldi_fbank, whisper_mel
from jaxaudio.audio.sinc import resample
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_bytes
from jaxaudio.models.checks import (
    Arrays,
    ForcedStage,
    Outputs,
    PackStage,
    Pairs,
    Params,
    ProbedCall,
    PublicValue,
    RealParts,
    Sample,
    Span,
    Study,
    decoded,
    decoded_positions,
    first_positions,
    prefilled,
    run_on,
)
from jaxaudio.models.cosyvoice3.codec import HiFT, Pitch, Source, flow_noise, source_draws
from jaxaudio.models.cosyvoice3.config import (
    FRAME_SAMPLES,
    LOOKAHEAD_TOKENS,
    MAX_FRAMES,
    MEL_BINS,
    TOKEN_FRAMES,
    LMConfig,
)
from jaxaudio.models.cosyvoice3.decoding import (
    Draws,
    StepInputs,
    StreamedSequence,
    TokenSequence,
    candidates,
    sample_token,
    without_banned,
)
from jaxaudio.models.cosyvoice3.model import CosyVoice3
from jaxaudio.models.cosyvoice3.networks import EULER_STEPS, SpeechLM
from jaxaudio.models.cosyvoice3.recipe import MelBuffer
from jaxaudio.models.cosyvoice3.solver import FlowItem, Stream
from jaxaudio.models.cosyvoice3.text import MARKER, TextSegment, prompt_text, upstream_segments
from jaxaudio.models.cosyvoice3.voices import MAX_FILE_BYTES, CosyVoice, prompt_mel
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder, padded

_ROOM = MAX_FRAMES // TOKEN_FRAMES
# The source's phase sums the pitch's rounding over all frames, and its harmonics multiply that.
_WAVEFORM_EQUAL_DB = 55.0


def _samples(pcm: np.ndarray) -> np.ndarray:
    return (np.atleast_2d(pcm) / np.float32(32768)).mean(axis=0)


def _stages(model: CosyVoice3) -> Any:
    return model.recipe.stages(Ladder([model.batch_size]), Usage())


def mels_of(model: CosyVoice3, items: list[FlowItem], stages: Any = None) -> list[np.ndarray]:
    stages = stages or _stages(model)
    mels = [model.recipe.submit(stages, item) for item in items]
    while stages.npu.step() | stages.flow.step():
        pass
    return [mel.result() for mel in mels]


def new_samples_of(model: CosyVoice3, buffers: list[MelBuffer]) -> list[np.ndarray]:
    stage = _stages(model).vocoder
    return run_on(stage, (model.recipe.vocoder.new_samples(stage, buffer) for buffer in buffers))


def _text(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    segments = upstream_segments(params["text"], model.tokenizer, None if params["text_frontend"] else False)
    ids = [model.tokenizer.encode(segment) for segment in segments]
    return {"segments": segments, "ids": [token for row in ids for token in row], "lengths": list(map(len, ids))}


def _prompt(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    voice = model.voice(Audio(_samples(inputs["pcm"]), params["rate"])).trimmed()
    return {"tokens": voice.tokens, "mel": voice.mel.T, "embedding": voice.embedding}


def _draws(params: Params, inputs: Arrays) -> Draws:
    if params.get("sampling") == "greedy":
        return Draws([0], draws=np.full((_ROOM, 2), -1, np.float32))
    return Draws([0], inputs.get("draws"), inputs.get("forced"))


def _lm(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    decoder, forced = model.recipe.decoder, inputs["forced"]
    segment = TextSegment(deque(inputs["text_ids"].tolist()))
    sequence = TokenSequence(model.config.lm, [], inputs["prompt_tokens"].tolist(), segment, _draws({}, inputs), _ROOM)
    sequence.resume()
    sequence.slots, sequence.steps_left = [0], 1
    state = prefilled(decoder, [sequence], 1, sequence.length + len(forced))
    logits = model.programs.once("logits", SpeechLM.logits, "lm")
    rows = [np.asarray(logits(state.hidden))]
    for _ in forced:
        state, _ = decoder.decode(state, [sequence], 1)
        rows.append(np.asarray(logits(state.hidden)))
    return {"logits": np.concatenate(rows)}


def _banned(model: CosyVoice3, is_early: bool) -> np.ndarray:
    """What a sequence of one text token bans at its first pick, or else at its last."""
    sequence = TokenSequence(model.config.lm, [], [], TextSegment(deque([0])), Draws([0]), _ROOM)
    sequence.resume()
    sequence.slots, steps = [0], StepInputs.idle(sequence.steps_left, 1)
    sequence.fill_inputs(steps)
    return steps.banned[0 if is_early else -1]


def _sampler(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    config, draws = model.config.lm, inputs["draws"].astype(np.float32)
    ban = model.programs.once("ban", partial(without_banned, config))
    logits = np.tile(ban(inputs["logits"][None], _banned(model, params["before_min_len"])), (len(draws), 1))
    history = np.tile(inputs["history"][-config.window :].astype(np.int32), (len(draws), 1))
    ids, shares = (
        np.asarray(out)[0] for out in model.programs.once("nucleus", partial(candidates, config))(logits[:1])
    )
    picks = model.programs.once("sampler", partial(sample_token, config))(logits, history, draws)
    return {"nucleus_ids": ids[shares > 0], "nucleus_probs": shares[shares > 0] / shares.sum(), "picks": picks}


def _lm_generate(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    prompts = inputs["prompt_text_ids"].tolist(), inputs["prompt_tokens"].tolist()
    kind: Any = TokenSequence
    if params["text_stream"]:
        kind = partial(StreamedSequence, marker=model.tokenizer.encode(MARKER)[0])
    sequence = kind(
        model.config.lm, *prompts, TextSegment(deque(inputs["text_ids"].tolist())), _draws(params, inputs), _ROOM
    )
    decoded(model.recipe.decoder, sequence)
    return {"picks": sequence.picks, "pick_logp": sequence.logp, "tokens": sequence.tokens}


def _fixed_noise(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    draws, harmonics = source_draws(model.config), model.config.hift.overtones + 1
    first = draws.uniform(32, harmonics)
    draws.skip((MAX_FRAMES * FRAME_SAMPLES - 64) * harmonics)
    source = {"source_first": first, "source_last": draws.uniform(32, harmonics)}
    return {"flow_first": flow_noise()[:8].T, "flow_last": flow_noise()[-8:].T, **source}


def _flow_item(params: Params, inputs: Arrays) -> FlowItem:
    tokens, mel = inputs.get("prompt_tokens", np.zeros(0, np.int32)), inputs.get("prompt_mel", np.zeros((MEL_BINS, 0)))
    voice = CosyVoice(tokens, mel.T.astype(np.float32), inputs["embedding"])
    return FlowItem(voice, inputs["tokens"], not params["finalize"], inputs["noise"].T if "noise" in inputs else None)


def _flow_encoder(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    _, mu, _, spks = model.recipe.solver.conditions(_flow_item(params, inputs))
    return {"mu": mu.T, "spks": spks}


def _estimator(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    x, mu, cond, spks, t, mask = (inputs[name] for name in ("x", "mu", "cond", "spks", "t", "mask"))
    velocity = model.estimator.step(x, mu, cond, spks, float(t[0]), mask, chunked=params["streaming"])
    return {"velocity": velocity[..., : np.count_nonzero(mask[0])]}


def _in_window(model: CosyVoice3, frames: np.ndarray) -> np.ndarray:
    return padded(frames, model.recipe.vocoder.frames.fit(len(frames)))[None]


def _hift_f0(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    mel = inputs["mel"].T
    count = len(mel) - (0 if params["finalize"] else LOOKAHEAD_TOKENS)
    program = model.programs.once("hift_pitch", Pitch.__call__, "codec", lambda hift: hift.pitch)
    return {"f0": np.asarray(program(_in_window(model, mel)))[0, :count]}


def _hift_source(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    pitch = _in_window(model, inputs["f0"])
    noise = _in_window(model, model.recipe.vocoder.noise.mix(inputs["source_noise"]))
    program = model.programs.once("hift_source", Source.__call__, "codec", lambda hift: hift.source)
    source, _ = program(pitch, noise, np.zeros(1, np.uint32), np.zeros(1, np.int32))
    return {"source": np.asarray(source)[0, : len(inputs["source_noise"])]}


def _hift_decode(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    mel, source = inputs["mel"].T, _in_window(model, inputs["source"].reshape(-1, FRAME_SAMPLES)).reshape(1, -1)
    audio = model.programs.once("hift_decode", HiFT.decode, "codec")(
        _in_window(model, mel), source, np.array([len(mel)], np.int32)
    )
    return {"audio": np.asarray(audio)[0, : len(inputs["source"])]}


def _hift(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    mel, noise = inputs["mel"].T, model.recipe.vocoder.noise.mix(inputs["source_noise"])
    buffer, chunks = MelBuffer(noise=lambda start, end: noise[start:end]), []
    for count in params.get("frames", [len(mel)]):
        buffer.mel, buffer.is_complete = mel[:count], count == len(mel)
        chunks += new_samples_of(model, [buffer])
    return {"audio": np.concatenate(chunks), "chunk_samples": list(map(len, chunks))}


def _tts_request(model: CosyVoice3, params: Params, inputs: Arrays) -> SpeechRequest:
    mode, prompt = params["mode"], params.get("prompt_text")
    voice = model.voice(
        Audio(_samples(inputs["prompt_pcm"]), params["prompt_rate"]), None if mode == "instruct" else prompt
    )
    if mode == "saved_speaker":
        with tempfile.TemporaryDirectory() as folder:
            voice.save(path := Path(folder, "voice.safetensors"))
            voice = model.read_voice(path)
    return SpeechRequest(
        params.get("text_pieces") or params.get("text", ""),
        voice=voice,
        instruct=prompt if mode == "instruct" else None,
        source=Audio(_samples(inputs["source_pcm"]), params["source_rate"]) if mode == "vc" else None,
        speed=params["speed"],
        split="upstream",
    )


def _tts(model: CosyVoice3, params: Params, inputs: Arrays) -> dict[str, Any]:
    job = model.prepare(_tts_request(model, params, inputs), params["stream"], lambda _: _draws(params, inputs))
    segments = job.record = []
    if job.stream:
        chunks = list(model.engine.stream(job))
    else:
        (audio,) = model.engine.run([job])
        ends = FRAME_SAMPLES * np.cumsum([buffer.frames_done for _, buffer in segments])
        chunks = np.split(audio.samples, ends[:-1])
    return {
        "tokens": [token for tokens, _ in segments for token in tokens],
        "segment_tokens": [len(tokens) for tokens, _ in segments],
        "chunk_samples": list(map(len, chunks)),
        "mel": np.concatenate([buffer.mel for _, buffer in segments]).T,
        "audio": np.concatenate(chunks)[:: params["audio_stride"]],
    }


PACK_STAGES: dict[str, PackStage] = {
    "text": _text,
    "resample": lambda _, params, inputs: {"audio": resample(_samples(inputs["pcm"]), params["rate"], params["to"])},
    "whisper_mel": lambda _, params, inputs: {"features": whisper_mel(_samples(inputs["pcm"])).T},
    "fbank": lambda _, params, inputs: {"features": kaldi_fbank(_samples(inputs["pcm"]))},
    "prompt_mel": lambda _, params, inputs: {"features": prompt_mel(_samples(inputs["pcm"])).T},
    "prompt": _prompt,
    "lm": _lm,
    "sampler": _sampler,
    "lm_generate": _lm_generate,
    "fixed_noise": _fixed_noise,
    "flow_encoder": _flow_encoder,
    "estimator": _estimator,
    "flow": lambda model, params, inputs: {"mel": mels_of(model, [_flow_item(params, inputs)])[0].T},
    "hift_f0": _hift_f0,
    "hift_source": _hift_source,
    "hift_decode": _hift_decode,
    "hift": _hift,
    "hift_stream": _hift,
    "tts": _tts,
}


def _example(model: CosyVoice3, text: str, seed: int, seconds: float) -> SpeechRequest:
    request = replace(model.workload(seed, seconds), text=text)
    return replace(request, voice=None) if model.voice_names() else request


def _first_segment(model: CosyVoice3, request: SpeechRequest, forced: np.ndarray | None = None) -> TokenSequence:
    job = model.prepare(request, draws=None if forced is None else lambda _: Draws([0], forced=forced))
    if not isinstance(request.text, str) or not isinstance(segment := next(job.segments.contents), TextSegment):
        raise JaxAudioError("A study needs a request with its text whole, and no source recording.")
    return job.new_sequence(0, segment)


def _sample(model: CosyVoice3, request: SpeechRequest) -> Sample:
    request = replace(request.seeded(), voice=model.voice(request.voice, request.voice_text))
    sequence = decoded(model.recipe.decoder, _first_segment(model, request))
    return {"request": request, "voice": request.voice.trimmed(), "tokens": np.array(sequence.tokens, np.int32)}


def _language(model: CosyVoice3, samples: list[Sample]) -> list[Outputs]:
    decoder, rows = copy.copy(model.recipe.decoder), model.ladders["batch"].fit(len(samples))
    decoder.steps_per_call = 1  # the logits are read between steps
    head = model.programs.once("logits", SpeechLM.logits, "lm")
    counts = {_first_segment(model, sample["request"], sample["tokens"]): len(sample["tokens"]) for sample in samples}
    for row, sequence in enumerate(counts):
        sequence.resume()
        sequence.slots = [row]
    length = max(sequence.length + count for sequence, count in counts.items())
    state, steps = prefilled(decoder, list(counts), rows, length), []
    for step in range(max(counts.values())):
        steps.append(np.asarray(head(state.hidden)))
        state, _ = decoder.decode(state, [sequence for sequence, count in counts.items() if step < count], rows)
    logits = np.stack(steps, axis=1)
    return [{"logits": logits[row, :count]} for row, count in enumerate(counts.values())]


def _flow(model: CosyVoice3, samples: list[Sample]) -> list[Outputs]:
    def item(sample: Sample) -> FlowItem:
        steps, guidance = sample["request"].steps or EULER_STEPS, sample["request"].guidance
        return FlowItem(sample["voice"], sample["tokens"], steps=steps, guidance=guidance)

    return [{"mel": mel} for mel in mels_of(model, list(map(item, samples)))]


def _vocoder(model: CosyVoice3, samples: list[Sample]) -> list[Outputs]:
    return [{"audio": audio} for audio in new_samples_of(model, [MelBuffer(sample["mel"], True) for sample in samples])]


def _streamed(model: CosyVoice3, sample: Sample) -> Pairs:
    """A stream's flow is masked by chunks, by design. So its pieces are set against the whole under that mask."""
    voice, mel, stream, stages = sample["voice"], sample["mel"], Stream(sample["voice"]), _stages(model)
    end = model.recipe.piece_end(voice, 0, 0)
    tokens = np.resize(sample["tokens"], model.recipe.piece_end(voice, end - LOOKAHEAD_TOKENS, 0))  # repeated, if few
    (first,) = mels_of(model, [FlowItem(voice, tokens[:end], True, stream=stream)], stages)
    (second,) = mels_of(model, [FlowItem(voice, tokens, True, stream=stream, heard=len(first))], stages)
    flow = mels_of(model, [FlowItem(voice, tokens, True)])[0], np.concatenate([first, second])
    buffer, pieces = MelBuffer(), []
    for count in (len(mel) // 3, 2 * len(mel) // 3, len(mel)):
        buffer.mel, buffer.is_complete = mel[:count], count == len(mel)
        pieces += new_samples_of(model, [buffer])
    return {"flow": flow, "vocoder": (sample["audio"], np.concatenate(pieces))}


def _is_published_size(model: CosyVoice3, request: SpeechRequest) -> bool:
    return model.config.lm == LMConfig()


def _has_upstreams_prompt(model: CosyVoice3, request: SpeechRequest) -> bool:
    """The user has to give its `asset/zero_shot_prompt.wav` as the voice."""
    if not (isinstance(request.voice, str | os.PathLike) and os.path.isfile(request.voice)):
        return False
    digest = hashlib.sha256(read_bytes(request.voice, MAX_FILE_BYTES)).hexdigest()
    return _is_published_size(model, request) and digest.startswith("c7b31d6d")


def _passport_ids(model: CosyVoice3, request: SpeechRequest) -> list[int]:
    text = "Please remember to bring your passport and boarding pass to the airport."
    return [*model.tokenizer.encode(prompt_text()), *model.tokenizer.encode(text)]


def _passport_ranks(model: CosyVoice3, request: SpeechRequest) -> np.ndarray:
    """How many ids we find likelier than each code that the source sampled, with no voice."""
    codes = np.array([2451, 628, 3411, 4176, 6535, 1442, 2161, 6399], np.int32)
    inputs = {"text_ids": np.array(_passport_ids(model, request)), "prompt_tokens": codes[:0], "forced": codes}
    logits = _lm(model, {}, inputs)["logits"][:-1]
    return (~(logits <= np.take_along_axis(logits, codes[:, None], axis=1))).sum(axis=1)


_SGLANG = (
    "sgl-project/sglang-omni, sglang_omni_mlx/native/ci/model_golden/fun-cosyvoice3-0.5b-2512.json at c2eadf47130f"
)
_PUBLIC_VALUES = (
    PublicValue(
        what="text ids",
        stage="text",
        source=_SGLANG,
        fits=_is_published_size,
        measure=_passport_ids,
        expected=(2610, 525, 264, 10950, 17847, 13, 151646, 5501, 6099),
    ),
    PublicValue(
        what="ranks of sampled codes",
        stage="language",
        source=_SGLANG,
        fits=lambda model, request: _is_published_size(model, request) and model.checkpoint.variant != "rl",
        measure=_passport_ranks,
        expected=(0,) * 8,
        tolerance=24,  # they were drawn from the top 25 of a float16 port
        misses_allowed=1,
    ),
    PublicValue(
        what="a recording's tokens",
        stage="prompt",
        source="FluidInference/mobius, models/tts/cosyvoice3/coreml/REPORT.md at 1bb5e3eb65a2",
        fits=_has_upstreams_prompt,
        measure=lambda model, request: model.voice(request.voice).tokens,
        expected=(4966, 488, 244, 28, 28, 28, 1, 108, 5535, 5049),
        misses_allowed=3,  # the quantiser turns the least rounding into another token
    ),
)


def _real_rows(call: ProbedCall) -> Iterator[list[Span]]:
    """The flow's rows lie end to end."""
    layout = call.arguments[1]
    owners = np.where(layout.ends > layout.starts, layout.owners[layout.places], -1)
    for request in range(len(call.items)):
        frames = np.flatnonzero(owners == request)
        yield [(0, start, start + len(frames)) for start in np.unique(layout.twins[:, frames[0]])]


def _new_frames(call: ProbedCall) -> Iterator[list[Span]]:
    """A window's other frames are those of its neighbours. The last layer has one more position, at its start."""
    rate, extra = divmod(call.positions, call.arguments[0].shape[1])
    for row, (buffer, start, end) in enumerate(call.items):
        first, last = buffer.frames_done - start, buffer.audible(end) - start
        yield [(row, first * rate + extra * (first > 0), last * rate + extra)]


STUDY = Study(
    example=_example,
    sample=_sample,
    stages={
        "language": ForcedStage(_language),
        "flow": ForcedStage(_flow),
        "vocoder": ForcedStage(_vocoder, follows=True, is_codec=True, equal_db=_WAVEFORM_EQUAL_DB),
    },
    streamed=_streamed,
    public_values=_PUBLIC_VALUES,
    real_parts={
        "prefill": RealParts(lambda call: first_positions(call.arguments[2])),
        "decode": decoded_positions("lengths"),
        "flow": RealParts(_real_rows, are_apart=True),
        "hift": RealParts(_new_frames),
    },
)
