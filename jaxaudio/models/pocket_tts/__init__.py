"""Kyutai's Pocket TTS."""
