"""Pocket TTS, CosyVoice3 and YuE2 in JAX."""

from typing import TYPE_CHECKING

from jaxaudio.lazy import lazy_names

if TYPE_CHECKING:
    from jaxaudio.audio.sound import Audio, Timing
    from jaxaudio.audio.subtitles import save_subtitles
    from jaxaudio.batch import run_batch
    from jaxaudio.errors import BatchError, JaxAudioError, JaxAudioWarning
    from jaxaudio.models.networks import load_networks, save_networks
    from jaxaudio.models.registry import load
    from jaxaudio.models.speech import SpeechModel, Voice
    from jaxaudio.models.speech_request import SpeechRequest
    from jaxaudio.models.yue2.model import YuE2
    from jaxaudio.models.yue2.request import SongRequest
    from jaxaudio.models.yue2.song import SongResult
    from jaxaudio.study.capture import capture
    from jaxaudio.study.numerics.port import compare
    from jaxaudio.study.verification import verify
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "Audio": "audio.sound",
            "Timing": "audio.sound",
            "save_subtitles": "audio.subtitles",
            "run_batch": "batch",
            "BatchError": "errors",
            "JaxAudioError": "errors",
            "JaxAudioWarning": "errors",
            "load_networks": "models.networks",
            "save_networks": "models.networks",
            "load": "models.registry",
            "Voice": "models.speech",
            "SpeechModel": "models.speech",
            "YuE2": "models.yue2.model",
            "SpeechRequest": "models.speech_request",
            "SongRequest": "models.yue2.request",
            "SongResult": "models.yue2.song",
            "capture": "study.capture",
            "compare": "study.numerics.port",
            "verify": "study.verification",
        },
    )

__version__ = "0.2.0"
__all__ = [
    "Audio",
    "BatchError",
    "JaxAudioError",
    "JaxAudioWarning",
    "SongRequest",
    "SongResult",
    "SpeechModel",
    "SpeechRequest",
    "Timing",
    "Voice",
    "YuE2",
    "capture",
    "compare",
    "load",
    "load_networks",
    "run_batch",
    "save_networks",
    "save_subtitles",
    "verify",
]
