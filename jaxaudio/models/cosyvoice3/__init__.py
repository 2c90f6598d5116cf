"""FunAudioLLM's CosyVoice3."""

from jaxaudio.models.cosyvoice3.model import CosyVoice3

MODEL = CosyVoice3
