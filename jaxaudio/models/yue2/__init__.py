"""YuE2: style and lyrics to a score, semantic codes, latents and a stereo song."""
