"""Pocket TTS, CosyVoice3 and YuE2 in JAX."""

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, JaxAudioWarning
from jaxaudio.models.registry import load
from jaxaudio.models.speech import Voice
from jaxaudio.models.speech_request import SpeechRequest

__all__ = ["Audio", "JaxAudioError", "JaxAudioWarning", "SpeechRequest", "Voice", "load"]
