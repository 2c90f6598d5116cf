"""Kyutai's Pocket TTS."""

from jaxaudio.models.pocket_tts.model import PocketTTS

MODEL = PocketTTS
