"""Speech recognition, and the word error of a transcript. Needs the `listen` extra.

The recogniser and `error_rate` use none of the resampling or text handling that they judge, so a fault there cannot
cancel itself. `word_errors` judges users' own texts, and so forgives the ways in which one utterance can be written.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, check_choice, import_extra
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.numbers import LANGUAGES, digit_by_digit, in_words
from jaxaudio.text.reading import as_spoken

Transcriber = Callable[[Audio], str]
BATCH = 16  # recordings that Whisper transcribes together

HAN = "\u3400-\u9fff"
_UNIT = re.compile(rf"[{HAN}]|[^\W_{HAN}]+(?:'[^\W_{HAN}]+)*")
_SIMPLIFIED = "这段话用简体字记录。"  # Whisper writes Chinese in the script of its prompt
_TOKENS_PER_SECOND = 15  # over any speaker's pace; on noise, Whisper repeats itself until it is stopped

_NUMBER = (
    "(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen"
    "|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)"
)
_ORDINAL = "(?:first|second|third|[a-z]+th)"
_POWER, _MONEY = "(?:hundred|thousand|[mb]illion)", "(?:dollar|pound|euro)s?"
# English has several wordings for one figure, and the figure does not say which was spoken.
_SAME_WORDS = {
    re.compile(rf"\ba (?={_POWER}\b)"): "one ",
    re.compile(rf"\b({_POWER}|{_MONEY}) and (?=(?:{_NUMBER}|{_ORDINAL})\b)"): r"\1 ",
    re.compile(rf"\b({_MONEY}(?: {_NUMBER}){{1,2}}) (?:cents?|pence)\b"): r"\1",
    re.compile(rf"\boh(?= {_NUMBER}\b)|(?<=\w )oh(?= oh\b)"): "zero",
    re.compile(rf"\b({_NUMBER}) oh\b"): r"\1 zero",
}
_SHORT_FORMS = {"mr": "mister", "mrs": "missus", "dr": "doctor", "ok": "okay"}
_WHOLE = re.compile(r"(?<![\w.,:$£€])[0-9]{1,12}(?![\w%]|[.,:][0-9])")


_extra = functools.partial(import_extra, extra="listen")


def words_of(text: str) -> list[str]:
    """Split a text into words, without case or punctuation. A Chinese character counts as a word."""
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
    return float(_extra("jiwer").wer(references, [_units(text) for text in transcripts]))


def count_words(text: str) -> int:
    return len(words_of(text))


def count_errors(text: str, transcript: str) -> int:
    """The words that were changed, dropped or added."""
    return round(error_rate([text], [transcript]) * count_words(text))


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns at each call about Whisper's own settings, which our user cannot change."""
    logging = _extra("transformers").logging
    earlier = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(earlier)


@contextmanager
def _explaining_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise JaxAudioError(
            f"Cannot listen with {name}. Name a Whisper model or its folder, such as openai/whisper-base. ({error})"
        ) from error


def _check_whisper(name: str) -> None:
    _extra("torch")
    with _explaining_load_errors(name):
        if (kind := _extra("transformers").WhisperConfig.get_config_dict(name)[0].get("model_type")) != "whisper":
            raise ValueError(f"its model_type is {kind}")


def check_transcriber(transcriber: Transcriber | str) -> None:
    """Refuse a missing extra, or a name that is no Whisper model's. It loads no weights."""
    _extra("jiwer")
    if not callable(transcriber):
        _check_whisper(transcriber)


@functools.lru_cache(1)
def _load_whisper(name: str, on_gpu: bool) -> tuple[Any, Any]:
    _check_whisper(name)
    torch, transformers = _extra("torch"), _extra("transformers")
    device, dtype = ("cuda", torch.float16) if on_gpu and torch.cuda.is_available() else ("cpu", torch.float32)
    with _explaining_load_errors(name):
        # Named classes, safetensors and a built-in attention: nothing in the repository can choose code to run.
        network = transformers.WhisperForConditionalGeneration.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, attn_implementation="sdpa", dtype=dtype
        )
        return transformers.WhisperProcessor.from_pretrained(name, trust_remote_code=False), network.to(device)


class Whisper:
    """A Whisper model, by hub id or folder. With `on_gpu`, it runs on a GPU if torch has one."""

    def __init__(self, name: str, on_gpu: bool = False) -> None:
        self._name = name
        self._processor, self._network = _load_whisper(str(name), on_gpu)

    def options_for(self, language: str | None) -> dict[str, Any]:
        known = getattr(self._network.generation_config, "lang_to_id", None)
        check_choice(f"The language for {self._name}", language, [token.strip("<|>") for token in known or ["en"]])
        options = {"language": language, "task": "transcribe"} if known else {}
        if language == "zh":
            prompt = self._processor.get_prompt_ids(_SIMPLIFIED, return_tensors="pt")
            return options | {"prompt_ids": prompt.to(self._network.device)}
        return options

    def transcribe(self, audios: Sequence[Audio], language: str | None = None) -> list[str]:
        """Transcribe the recordings. Without a `language` such as "de", Whisper detects that of each."""
        window = self._processor.feature_extractor.chunk_length
        audible = [audio for audio in audios if audio.samples.any()]  # Whisper makes words up for silence
        short = [audio for audio in audible if audio.seconds <= window]
        batches = [short[start : start + BATCH] for start in range(0, len(short), BATCH)]
        batches += [[audio] for audio in audible if audio.seconds > window]
        transcripts: dict[Audio, str] = {}
        for batch in batches:
            transcripts.update(zip(batch, self._batch(batch, language, batch[0].seconds > window), strict=True))
        return [transcripts.get(audio, "") for audio in audios]

    def _batch(self, audios: list[Audio], language: str | None, is_long: bool) -> list[str]:
        """In a long recording, each window starts at the last timestamp of the one before."""
        from scipy.signal import resample_poly

        rate, network = self._processor.feature_extractor.sampling_rate, self._network
        features = self._processor(
            [resample_poly(a.samples.reshape(len(a.samples), -1).mean(axis=1), rate, a.sample_rate) for a in audios],
            sampling_rate=rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
            device=network.device.type,
        ).to(network.device, network.dtype)
        limits = [min(400, 20 + int(_TOKENS_PER_SECOND * audio.seconds)) for audio in audios]
        with _quiet():
            options = self.options_for(language)
            ids = network.generate(**features, **options, return_timestamps=is_long, max_new_tokens=max(limits))
            own = ids if is_long else [row[:limit] for row, limit in zip(ids, limits, strict=True)]
            return [text.strip() for text in self._processor.batch_decode(own, skip_special_tokens=True)]


def whisper(name: str, language: str | None = None) -> Transcriber:
    """Return a transcriber that runs Whisper on the CPU, one recording at a time."""
    recogniser = Whisper(name)
    recogniser.options_for(language)  # an unknown language is refused before any audio is made
    return lambda audio: recogniser.transcribe([audio], language)[0]


def _words(text: str, language: str | None, lexicon: Lexicon | None = None) -> list[str]:
    with suppress(JaxAudioError):  # Chinese figures need wetext, which a job with `normalize` off may lack
        text = as_spoken(text, language, lexicon)
    text = " ".join(words_of(text))
    if language == "en":
        for wording, plain in _SAME_WORDS.items():
            text = wording.sub(plain, text)
    return [_SHORT_FORMS.get(word, word) for word in text.split()]


def _readings(transcript: str, language: str | None) -> Iterator[str]:
    """1905 may have been said as the front end would say it, or as a count, a year or four digits."""
    yield transcript
    if language and language in ("en", "zh", *LANGUAGES) and _WHOLE.search(transcript):
        yield _WHOLE.sub(lambda number: in_words(int(number[0]), language), transcript)
        yield _WHOLE.sub(lambda number: in_words(int(number[0]), language, "numbering-year"), transcript)
        yield _WHOLE.sub(lambda number: digit_by_digit(number[0], language), transcript)


def _edits(said: list[str], heard: list[str]) -> int:
    """Words that differ only in their spaces or apostrophes, as "per cent" and "percent" do, are the same."""
    [chunks] = _extra("jiwer").process_words(" ".join(said), " ".join(heard)).alignments
    edits = 0
    for is_equal, group in itertools.groupby(chunks, lambda chunk: chunk.type == "equal"):
        run = list(group)
        ours, theirs = (
            said[run[0].ref_start_idx : run[-1].ref_end_idx],
            heard[run[0].hyp_start_idx : run[-1].hyp_end_idx],
        )
        if not is_equal and "".join(ours).replace("'", "") != "".join(theirs).replace("'", ""):
            edits += max(len(ours), len(theirs))
    return edits


def word_errors(text: str, transcript: str, language: str | None, lexicon: Lexicon | None = None) -> tuple[int, int]:
    """The words changed, dropped or added, and the words of `text`, to which any lexicon has been applied already."""
    if not (said := _words(text, language)):
        return 0, 0
    readings = itertools.product(_readings(transcript, language), {None, lexicon})
    return min(_edits(said, _words(reading, language, terms)) for reading, terms in readings), len(said)
