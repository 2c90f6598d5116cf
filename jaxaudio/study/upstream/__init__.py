"""Recording a reference pack from a model's own upstream code, on the user's weights."""

from jaxaudio.study.upstream.driver import check_pack_folder, record_pack

__all__ = ["check_pack_folder", "record_pack"]
