"""A song, as far as it has been made."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.files import PathLike
from jaxaudio.models.yue2 import saved
from jaxaudio.models.yue2.request import STAGES, SongRequest


@dataclass(frozen=True, eq=False)
class SongResult:
    """What a stage makes is None until that stage has run."""

    request: SongRequest  # with the model's defaults filled in
    abc: str | None = None  # the score's text; there is none with cot="off"
    abc_ids: np.ndarray | None = None
    prefix: np.ndarray | None = None  # the ids that the later stages are conditioned on
    codes: np.ndarray | None = None  # int32 [frames], 25 a second
    latents: np.ndarray | None = None  # float32 [frames, 64]
    audio: Audio | None = None  # stereo
    abc_truncated: bool = False  # `max_tokens` ended the stage, not the model
    semantic_truncated: bool = False
    model: str = ""
    is_noise: bool = False  # it came from random weights
    timing: dict[str, float] = field(default_factory=dict)  # seconds by stage

    @property
    def truncated(self) -> bool:
        return self.abc_truncated or self.semantic_truncated

    @property
    def stages(self) -> tuple[str, ...]:
        """Those that are finished."""
        missing = [made is None for made in (self.prefix, self.codes, self.latents, self.audio)]
        return STAGES[: [*missing, True].index(True)]

    @property
    def stages_left(self) -> tuple[str, ...]:
        return STAGES[len(self.stages) : STAGES.index(self.request.stop_after or STAGES[-1]) + 1]

    def save(self, folder: PathLike) -> None:
        """Write the finished stages in upstream's layout, replacing any song that `folder` holds."""
        for stage in self.stages:
            saved.write_stage(self, stage, Path(folder))

    @classmethod
    def load(cls, folder: PathLike) -> "SongResult":
        """A plan, a part-made song or a whole one, saved by jaxaudio or by upstream."""
        return cls(**saved.read(Path(folder)))
