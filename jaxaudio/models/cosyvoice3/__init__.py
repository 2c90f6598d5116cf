"""FunAudioLLM's CosyVoice3."""
