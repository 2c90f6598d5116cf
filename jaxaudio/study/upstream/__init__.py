"""Recording a reference pack from a model's own upstream code, on the user's weights."""

from jaxaudio.study.upstream.driver import record_pack

__all__ = ["record_pack"]
