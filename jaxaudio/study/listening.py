"""Whether speech says its text, as judged by a recogniser. Needs the `listen` extra.

The judge uses none of the resampling or text handling that it judges, so a fault there cannot cancel itself.
"""

import functools
import importlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Unavailable
from jaxaudio.models.speech import SpeechModel
from jaxaudio.study.sentences import SENTENCES

Transcriber = Callable[[Audio], str]
MAX_ERROR_RATE = 0.3  # leaves room for a small recogniser's own mistakes; a broken model is near 1

_HAN = "\u3400-\u9fff"
_UNIT = re.compile(rf"[{_HAN}]|[^\W_{_HAN}]+(?:'[^\W_{_HAN}]+)*")
_SIMPLIFIED = "这段话用简体字记录。"  # Whisper writes Chinese in the script of its prompt
_TOKENS_PER_SECOND = 15  # over any speaker's pace; on noise, Whisper repeats itself until it is stopped


class CannotListen(JaxAudioError, Unavailable):
    """The model makes no speech to judge."""


@dataclass(frozen=True)
class Hearing:
    texts: list[str]
    transcripts: list[str]
    error_rate: float
    max_error_rate: float = MAX_ERROR_RATE

    @property
    def passed(self) -> bool:
        return self.error_rate <= self.max_error_rate


def extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JaxAudioError(f"Listening needs {module}: install jaxaudio with its `listen` extra.") from error


def words_of(text: str) -> list[str]:
    """Without case or punctuation. A Chinese character counts as a word."""
    return _UNIT.findall(unicodedata.normalize("NFKC", text).casefold().replace("’", "'"))


def _units(text: str) -> str:
    return " ".join(words_of(text))


def _references(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise JaxAudioError("Listening takes a list of texts, not one string.")
    if not any(references := [_units(text) for text in texts]):
        raise JaxAudioError("The texts have no words to listen for.")
    return references


def error_rate(texts: Sequence[str], transcripts: Sequence[str]) -> float:
    """Edits over all the words of `texts`, a Chinese character counting as a word. Forgives case and punctuation."""
    references = _references(texts)
    if isinstance(transcripts, str) or len(transcripts) != len(texts):
        raise JaxAudioError(f"Give a list of {len(texts)} transcripts, one for each text.")
    return float(extra("jiwer").wer(references, [_units(text) for text in transcripts]))


def count_words(text: str) -> int:
    return len(words_of(text))


def count_errors(text: str, transcript: str) -> int:
    """The words that were changed, dropped or added."""
    return round(error_rate([text], [transcript]) * count_words(text))


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns at each call about Whisper's own settings, which our user cannot change."""
    logging = extra("transformers").logging
    earlier = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(earlier)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise JaxAudioError(
            f"Cannot listen with {name}. Name a Whisper model or its folder, such as openai/whisper-base. ({error})"
        ) from error


def _check_whisper(name: str) -> None:
    extra("torch")
    with _reading(name):
        if (kind := extra("transformers").WhisperConfig.get_config_dict(name)[0].get("model_type")) != "whisper":
            raise ValueError(f"its model_type is {kind}")


def check_transcriber(transcriber: Transcriber | str) -> None:
    """Refuse a missing extra, or a name that is no Whisper model's. It loads no weights."""
    extra("jiwer")
    if not callable(transcriber):
        _check_whisper(transcriber)


@functools.lru_cache(1)
def _load_whisper(name: str) -> tuple[Any, Any]:
    _check_whisper(name)
    torch, transformers = extra("torch"), extra("transformers")
    with _reading(name):
        # Named classes, safetensors and a built-in attention: nothing in the repository can choose code to run.
        network = transformers.WhisperForConditionalGeneration.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, attn_implementation="sdpa", dtype=torch.float32
        )
        return transformers.WhisperProcessor.from_pretrained(name, trust_remote_code=False), network


def whisper(name: str, language: str | None = None) -> Transcriber:
    """A Whisper model, by hub id or folder, on the CPU. With no `language` (such as "de"), it detects one."""
    processor, network = _load_whisper(str(name))
    from scipy.signal import resample_poly

    rate, window = processor.feature_extractor.sampling_rate, processor.feature_extractor.n_samples
    known = getattr(network.generation_config, "lang_to_id", None)
    check_choice(f"The language for {name}", language, [token.strip("<|>") for token in known or ["en"]])
    options = {"language": language, "task": "transcribe"} if known else {}
    if language == "zh":
        options["prompt_ids"] = processor.get_prompt_ids(_SIMPLIFIED, return_tensors="pt")

    def transcribe(audio: Audio) -> str:
        if not audio.samples.any():  # Whisper makes words up for silence
            return ""
        mono = np.mean(audio.samples.reshape(len(audio.samples), -1), axis=1)
        samples = resample_poly(mono, rate, audio.sample_rate)
        is_long = len(samples) > window  # then each window starts at the last timestamp of the one before
        features = processor(
            samples,
            sampling_rate=rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        limit = min(400, 20 + int(_TOKENS_PER_SECOND * audio.seconds))
        with _quiet():
            ids = network.generate(**features, **options, return_timestamps=is_long, max_new_tokens=limit)
            return processor.batch_decode(ids, skip_special_tokens=True)[0].strip()

    return transcribe


def languages_of(model: Model) -> list[str]:
    """Those that the model is tried in. Pocket TTS names its one language only in its files' paths."""
    if model.family == "cosyvoice3":
        return ["en", "zh"]
    names = f"{model.checkpoint.variant} {getattr(getattr(model, 'config', None), 'weights_path', '')}".lower()
    return [code for code, (name, _) in SENTENCES.items() if name in names][:1] or ["en"]


def only_language(model: Model) -> str | None:
    """None for a model of several, where the recogniser has to detect it."""
    own = languages_of(model)
    return own[0] if len(own) == 1 else None


def check_has_words(model: Model) -> None:
    if not isinstance(model, SpeechModel):
        raise CannotListen(f"{model.name} makes songs, and a speech recogniser is no judge of singing.")
    if model.is_noise:
        raise CannotListen(f"{model.name} has random weights, so there are no words to hear.")


def check_audible(model: Model, voice: Any) -> None:
    check_has_words(model)
    assert isinstance(model, SpeechModel)
    if voice is None and not model.voice_names():
        raise CannotListen(f"{model.name} comes with no voice. Give a recording or a voice file to speak with.")


def judges_for(
    texts: Sequence[str], languages: Sequence[str | None], transcriber: Transcriber | str
) -> list[Transcriber]:
    """One for each text, ready to listen in its language."""
    error_rate(texts, texts)  # bad texts and a missing extra are refused before any audio is made
    spoken = [
        code or ("zh" if re.search(f"[{_HAN}]", text) else None) for text, code in zip(texts, languages, strict=True)
    ]
    judges = {code: transcriber if callable(transcriber) else whisper(transcriber, code) for code in set(spoken)}
    return [judges[code] for code in spoken]


def hear(
    texts: Sequence[str],
    audios: Iterable[Audio],
    transcriber: Transcriber | str,
    *,
    language: str | None = None,
    max_error_rate: float = MAX_ERROR_RATE,
) -> Hearing:
    """Judge audio that is already made, one for each text. `transcriber` may be the name of a Whisper model."""
    return _heard(texts, [language] * len(texts), audios, transcriber, max_error_rate)


def _heard(
    texts: Sequence[str],
    languages: Sequence[str | None],
    audios: Iterable[Audio],
    transcriber: Transcriber | str,
    max_error_rate: float,
) -> Hearing:
    check_number("max_error_rate", max_error_rate, 0)
    judges = judges_for(texts, languages, transcriber)
    transcripts = [judge(audio) for judge, audio in zip(judges, audios, strict=True)]
    return Hearing(list(texts), transcripts, error_rate(texts, transcripts), max_error_rate)


def listen(
    model: Model,
    transcriber: Transcriber | str,
    texts: Sequence[str] | None = None,
    *,
    language: str | None = None,
    max_error_rate: float = MAX_ERROR_RATE,
    **settings: Any,
) -> Hearing:
    """Speak `texts`, by default a few sentences in the model's language, and judge them. `settings` are a request's."""
    check_audible(model, settings.get("voice"))
    assert isinstance(model, SpeechModel)
    languages: list[str | None]
    if texts is None:
        check_choice("With no texts, language", language, SENTENCES)
        own = [language] if language else languages_of(model)
        texts = [text for code in own for text in SENTENCES[code][1]]
        languages = [code for code in own for _ in SENTENCES[code][1]]
    else:
        languages = [language or only_language(model)] * len(texts)
    audios = (model.generate(text, **{"seed": seed, **settings}) for seed, text in enumerate(texts))
    return _heard(texts, languages, audios, transcriber, max_error_rate)
