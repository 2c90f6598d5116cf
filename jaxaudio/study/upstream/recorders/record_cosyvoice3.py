"""Records CosyVoice3: upstream speaks two short requests, and what went into and out of each stage becomes a case."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import soundfile
import torch
from cosyvoice3_loading import MARKER, open_upstream
from pack_writer import MIN_SNR_DB, PackWriter

_SYSTEM = "You are a helpful assistant."
_RECORDING, _TRANSCRIPT = "asset/zero_shot_prompt.wav", "希望你以后能够做的比我还好呦。"  # of upstream's checkout
_TEXT = "The last ferry leaves the harbour at dusk, and the gulls follow it out to sea."
_TEXTS = {
    "english": 'She said, "Room 2041 isn\'t ready!" We waited 15 minutes; then we left',
    "long": " ".join([_TEXT, "Nobody on the quay waves, for it is back by morning."] * 5),
    "chinese": "渡船傍晚离开港口（每天一班）. 海鸥跟着它飞向大海，一共 3 公里，",
    "tags": f"{_SYSTEM}{MARKER}[breath]Café, <strong>naïve</strong> [AH0] [j][ǐ]\n\n 👋",
}
_TOKENS = 45  # with the recording's 87, enough for a stream to have a first chunk and a last
_LOGIT_STEPS = 12
_VOCODER_FRAMES = 32
_MARGIN_DB = 15


class _Call(NamedTuple):
    arguments: dict[str, Any]  # those given by name
    result: Any


@contextmanager
def _calls_to(owner: Any, method: str) -> Iterator[list[_Call]]:
    calls, original = [], getattr(owner, method)

    def noted(*values: Any, **arguments: Any) -> Any:
        calls.append(_Call(arguments, original(*values, **arguments)))
        return calls[-1].result

    with mock.patch.object(owner, method, noted):
        yield calls


def _bar(run: Callable[[torch.Tensor], torch.Tensor], given: torch.Tensor, rounding: float) -> float:
    """A waveform's phase sums the pitch's rounding, so its bar is set under what upstream itself repeats."""
    exact = run(given).double()
    error = max((run(given * (1 + rounding * torch.randn_like(given))) - exact).norm() for _ in range(3))
    return min(MIN_SNR_DB, float((20 * torch.log10(exact.norm() / error)).floor()) - _MARGIN_DB)


class _Sampler:
    """Upstream's sampler on known draws, for a fixed count of tokens. A pick that rounding could change is forced."""

    def __init__(self, lm: Any) -> None:
        self._sample, self._speech, self._end = lm.sampling, lm.speech_token_size, lm.eos_token
        self.draws = np.random.default_rng(0).random((_TOKENS + 1, 2), np.float32)
        self.forced: list[int] = []  # −1 where the draws decide
        self.picks: list[int] = []

    def _pick(self, scores: torch.Tensor, *rest: Any) -> int:
        draws = iter(self.draws[len(self.picks)])

        def by_draw(shares: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            bounds = shares.double().cumsum(0)
            return (bounds <= float(next(draws)) * bounds[-1]).sum()[None]

        with mock.patch.object(torch.Tensor, "multinomial", by_draw):
            return self._sample(scores, *rest)

    def __call__(self, scores: torch.Tensor, *rest: Any) -> int:
        nudge = 1e-3 * torch.randn_like(scores)
        pick, *others = (self._pick(scores + sign * nudge, *rest) for sign in (0, 1, -1))
        is_free = others == [pick, pick]
        if len(self.picks) == _TOKENS:
            pick, is_free = self._end, False
        elif pick >= self._speech:
            pick, is_free = int(scores[: self._speech].argmax()), False
        self.picks.append(pick)
        self.forced.append(-1 if is_free else pick)
        return pick


def _record_text(pack: PackWriter, frontend: Any) -> None:
    for name, text in _TEXTS.items():
        segments = frontend.text_normalize(text)
        ids = [frontend._extract_text_token(segment)[0][0] for segment in segments]
        outputs = {"segments": segments, "ids": torch.cat(ids), "lengths": [len(row) for row in ids]}
        pack.add(f"text_{name}", "text", {}, outputs, {"text": text, "text_frontend": True})


class _Prompt(NamedTuple):
    path: str
    pcm: np.ndarray
    rate: int


def _choose_prompt(pack: PackWriter, frontend: Any) -> _Prompt:
    """Real speech, less a few first samples if rounding could change one of its tokens."""
    import cosyvoice

    recording = Path(cosyvoice.__path__[0]).parent / _RECORDING
    samples, rate = soundfile.read(recording)
    path, whole = str(pack.scratch / "prompt.wav"), np.clip(samples * 32768, -32768, 32767).astype(np.int16)

    def tokens(samples: np.ndarray) -> list[int]:
        soundfile.write(path, samples, rate, "FLOAT")
        return frontend._extract_speech_token(path)[0].tolist()

    for start in range(8):
        pcm = whole[start:]
        nudge = np.random.default_rng(0).normal(0, 1e-6, len(pcm))
        if tokens(pcm / 32768 + nudge) == tokens(pcm / 32768 - nudge):
            break
    soundfile.write(path, pcm, rate, "PCM_16")
    return _Prompt(path, pcm, rate)


def _record_prompt(pack: PackWriter, frontend: Any, prompt: _Prompt) -> None:
    voice = frontend.frontend_zero_shot("", "", prompt.path, 24000, "")
    outputs = {
        "tokens": voice["flow_prompt_speech_token"][0],
        "mel": voice["prompt_speech_feat"][0].T,
        "embedding": voice["flow_embedding"][0],
    }
    pack.add("prompt", "prompt", {"pcm": prompt.pcm}, outputs, {"rate": prompt.rate})


def _record_features(pack: PackWriter, frontend: Any, prompt: _Prompt) -> None:
    """What the front end feeds its two ONNX graphs."""
    from cosyvoice.utils.file_utils import load_wav

    resampled, path = load_wav(prompt.path, 16000)[0], str(pack.scratch / "16000.wav")
    pack.add("resample", "resample", {"pcm": prompt.pcm}, {"audio": resampled}, {"rate": prompt.rate, "to": 16000})
    pcm = (resampled * 32767).clamp(-32767, 32767).short().numpy()
    soundfile.write(path, pcm, 16000, "PCM_16")
    for stage, session, extract in (
        ("whisper_mel", frontend.speech_tokenizer_session, frontend._extract_speech_token),
        ("fbank", frontend.campplus_session, frontend._extract_spk_embedding),
    ):
        with mock.patch.object(session, "run", wraps=session.run) as run:
            extract(path)
        features = run.call_args.args[1][session.get_inputs()[0].name][0]
        pack.add(stage, stage, {"pcm": pcm}, {"features": features})


def _record_lm(pack: PackWriter, name: str, given: dict[str, Any], picks: list[int], steps: list[_Call]) -> None:
    inputs = {
        "text_ids": torch.cat([given["prompt_text"][0], given["text"][0]]),
        "prompt_tokens": given["prompt_speech_token"][0],
        "forced": picks[:_LOGIT_STEPS],
    }
    pack.add(f"lm_{name}", "lm", inputs, {"logits": torch.cat([step.result for step in steps[: _LOGIT_STEPS + 1]])})


def _record_flow(pack: PackWriter, name: str, call: _Call) -> None:
    given = call.arguments
    inputs = {
        "prompt_tokens": given["prompt_token"][0],
        "tokens": given["token"][0],
        "prompt_mel": given["prompt_feat"][0].T,
        "embedding": given["embedding"][0],
    }
    params = {key: given[key] for key in ("streaming", "finalize")}
    pack.add(f"flow_{name}", "flow", inputs, {"mel": call.result[0][0]}, params)


def _record_speech(pack: PackWriter, upstream: Any, prompt: _Prompt, mode: str, stream: bool) -> torch.Tensor:
    """One request end to end, with its language model and its first flow alone. Returns its mel [1, 80, frames]."""
    model, sampler = upstream.model, _Sampler(upstream.model.llm)
    speak, prompt_text = {
        "zero_shot": (upstream.inference_zero_shot, _SYSTEM + MARKER + _TRANSCRIPT),
        "instruct": (upstream.inference_instruct2, f"{_SYSTEM} Speak calmly.{MARKER}"),
    }[mode]
    with (
        mock.patch.object(model.llm, "sampling", sampler),
        _calls_to(model.llm, "inference") as requests,
        _calls_to(model.llm.llm_decoder, "forward") as steps,
        _calls_to(model.flow, "inference") as flows,
        _calls_to(model.hift, "inference") as vocoded,
    ):
        chunks = [chunk["tts_speech"][0] for chunk in speak(_TEXT, prompt_text, prompt.path, stream=stream)]
    _record_lm(pack, mode, requests[0].arguments, sampler.picks, steps)
    _record_flow(pack, mode, flows[0])
    tokens, mel = flows[-1].arguments["token"][0], vocoded[-1].arguments["speech_feat"]
    inputs = {"prompt_pcm": prompt.pcm, "draws": sampler.draws, "forced": sampler.forced}
    outputs = {
        "tokens": tokens,
        "segment_tokens": [len(tokens)],
        "chunk_samples": [len(chunk) for chunk in chunks],
        "mel": mel[0],
        "audio": torch.cat(chunks),
    }
    params = {"mode": mode, "stream": stream, "speed": 1.0, "text": _TEXT, "prompt_text": prompt_text}
    params |= {"prompt_rate": prompt.rate, "sampling": "draws", "audio_stride": 1, "mel_min_snr_db": MIN_SNR_DB}
    bar = _bar(lambda mel: model.hift.inference(mel)[0], mel, 1e-5)  # the mel carries the flow's rounding
    pack.add(f"tts_{mode}", "tts", inputs, outputs, params, bar)
    return mel


def _record_vocoder(pack: PackWriter, hift: Any, mel: torch.Tensor) -> None:
    mel = mel[..., -_VOCODER_FRAMES:]  # the start may be silence
    with _calls_to(hift.f0_predictor, "forward") as pitches:
        audio, source = hift.inference(mel)
    pitch, noise = pitches[0].result.float(), hift.m_source.l_sin_gen.sine_waves[0, : source.shape[-1]]

    def source_of(pitch: torch.Tensor) -> torch.Tensor:
        return hift.m_source(hift.f0_upsamp(pitch[None]).mT)[0]

    pack.add("hift_f0", "hift_f0", {"mel": mel[0]}, {"f0": pitch[0]}, {"finalize": True})
    inputs, bar = {"f0": pitch[0], "source_noise": noise}, _bar(source_of, pitch, 1e-7)
    pack.add("hift_source", "hift_source", inputs, {"source": source[0, 0]}, min_snr_db=bar)
    pack.add("hift_decode", "hift_decode", {"mel": mel[0], "source": source[0, 0]}, {"audio": audio[0]})


def _record_noise(pack: PackWriter, model: Any) -> None:
    flow, source = model.flow.decoder.rand_noise[0], model.hift.m_source.l_sin_gen.sine_waves[0]
    ends = {"flow_first": flow[:, :8], "flow_last": flow[:, -8:], "source_first": source[:32]}
    pack.add("fixed_noise", "fixed_noise", {}, ends | {"source_last": source[-32:]})


def main() -> None:
    pack = PackWriter()
    upstream = open_upstream(pack.checkpoint)
    _record_text(pack, upstream.frontend)
    prompt = _choose_prompt(pack, upstream.frontend)
    _record_features(pack, upstream.frontend, prompt)
    _record_prompt(pack, upstream.frontend, prompt)
    _record_noise(pack, upstream.model)
    mel = _record_speech(pack, upstream, prompt, "zero_shot", stream=False)
    _record_vocoder(pack, upstream.model.hift, mel)
    _record_speech(pack, upstream, prompt, "instruct", stream=True)
    pack.finish("CosyVoice")


if __name__ == "__main__":
    main()
