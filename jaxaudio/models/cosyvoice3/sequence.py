"""One segment's speech tokens as the host sees them: what to feed, when to stop, and which tokens to keep."""

from collections import deque
from collections.abc import Sequence as Ids
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.models.cosyvoice3.config import LMConfig
from jaxaudio.runtime.decoder import Sequence

SILENCE = frozenset({1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323})
LONGEST_SILENCE = 5
FEWEST_PER_TEXT_TOKEN, MOST_PER_TEXT_TOKEN = 2, 20
TEXT_TURN, SPEECH_TURN = 5, 15  # streamed text and speech take turns of these lengths


class Orders(NamedTuple):
    """What each row does at each step of one call. Every array begins [steps, rows]."""

    wanted: Any  # whether it takes the step
    draws: Any  # [..., 2], for `sample`
    forced: Any  # the id to take, or −1 to sample
    banned: Any  # how many ids, from the first that is not speech, cannot be sampled

    @classmethod
    def idle(cls, steps: int, rows: int) -> "Orders":
        shape = (steps, rows)
        return cls(
            np.zeros(shape, bool),
            np.zeros((*shape, 2), np.float32),
            np.full(shape, -1, np.int32),
            np.zeros(shape, np.int32),
        )


class Choices:
    """The draws behind each pick in turn. `draws` [n, 2] or `forced` [n] replace those of the seed."""

    def __init__(self, seed: Ids[int], draws: np.ndarray | None = None, forced: np.ndarray | None = None) -> None:
        self._generator = np.random.default_rng(list(seed))
        self._draws = np.zeros((0, 2), np.float32) if draws is None else draws
        self._forced = np.zeros(0, np.int32) if forced is None else forced

    def at(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The draws of `count` picks, and as many of their forced ids as there are."""
        while len(self._draws) < start + count:
            self._draws = np.concatenate([self._draws, self._generator.random((512, 2), np.float32)])
        return self._draws[start : start + count], self._forced[start : start + count]


@dataclass
class Line:
    """The text ids of one segment. Streamed text adds to them, from another thread, until the line is closed."""

    ids: deque[int] = field(default_factory=deque)
    closed: bool = True
    forced_tokens: int | None = None


def _speech(tokens: Ids[int]) -> list[int]:
    return [~int(token) for token in tokens]


class TokenSequence(Sequence):
    """Text that is whole from the start. Call `resume` before each submission."""

    def __init__(
        self, config: LMConfig, prompt_text: Ids[int], prompt_speech: Ids[int], line: Line, choices: Choices, room: int
    ) -> None:
        """`room` is the most tokens that the flow can take."""
        super().__init__(0, 0)
        self.config, self.line, self._choices, self._room = config, line, choices, room
        self._prompt_text, self._prompt_speech = list(prompt_text), _speech(prompt_speech)
        self.inputs: list[int] = []  # for the next prefill, as `SpeechLM.embed` takes them
        self.picks: list[int] = []
        self.logp: list[float] = []
        self.tokens: list[int] = []  # the picks that go to the flow
        self.finished = self.truncated = False
        self._history: list[int] = []
        self._ordered = 0  # picks asked of the device, which runs ahead of those received
        self._silent_run = 0
        self._bans = np.zeros(0, np.int32)  # for each pick, as in `Orders`

    def resume(self) -> bool:
        """Make ready to be submitted. False if more text has to come first."""
        config, text, forced = self.config, self.line.ids, self.line.forced_tokens
        self.inputs = [~config.start, *self._prompt_text, *text, ~config.task, *self._prompt_speech]
        count = len(text)
        self.length, self.steps_left = len(self.inputs), forced or min(self._room, MOST_PER_TEXT_TOKEN * count)
        self._ordered = len(self.picks)
        self._bans = np.zeros(self._ordered + self.steps_left, np.int32)
        self._bans[: FEWEST_PER_TEXT_TOKEN * count] = 1  # upstream means to ban the end, and bans the start
        if forced:
            self._bans[:] = config.vocabulary
        elif self.picks:  # the first attempt stopped before it had said anything
            self._bans[self._ordered] = config.vocabulary
        return True

    def recent_picks(self) -> np.ndarray:
        window = self.config.window
        return np.array(([-1] * window + self._history[-window:])[-window:], np.int32)

    def give_orders(self, orders: Orders) -> None:
        row, start, count = self.slots[0], self._ordered, min(len(orders.wanted), self.steps_left)
        draws, forced = self._choices.at(start, count)
        orders.wanted[:count, row] = True
        orders.draws[:count, row] = draws
        orders.forced[: len(forced), row] = forced
        orders.banned[:count, row] = self._bans[start : start + count]
        self._ordered += count

    def receive(self, outputs: tuple[np.ndarray, np.ndarray]) -> bool:
        picks = [pick for pick in outputs[0].tolist() if pick >= 0]  # the device gives nothing after a stop
        self.picks += picks
        self.logp += outputs[1].tolist()[: len(picks)]
        stopped = self._stopped
        speech = picks[: len(picks) - stopped]
        self._history += speech
        for pick in speech:
            self._silent_run = self._silent_run + 1 if pick in SILENCE else 0
            if self._silent_run <= LONGEST_SILENCE or self.line.forced_tokens:
                self.tokens.append(pick)
        return stopped

    @property
    def _stopped(self) -> bool:
        return self.picks[-1] >= self.config.speech_tokens

    def left_scheduler(self) -> None:
        """Settle whether it is `finished`, or is to be resumed."""
        self.finished = bool(self.tokens) or len(self.picks) > 1
        self.truncated = not self._stopped and not self.line.forced_tokens


class StreamedSequence(TokenSequence):
    """Text that arrives over time: five ids of it are fed for every fifteen speech tokens."""

    keeps_state = True

    def __init__(
        self, config: LMConfig, prompt_text: Ids[int], prompt_speech: Ids[int], *rest: Any, marker: int
    ) -> None:
        super().__init__(config, prompt_text, prompt_speech, *rest)
        cut = self._prompt_text.index(marker) + 1
        self._held = [~config.start, *self._prompt_text[:cut]]  # fed next, unless a turn of text replaces it
        self._text = deque(self._prompt_text[cut:])
        self._turn = SPEECH_TURN - len(prompt_speech) % SPEECH_TURN
        self._fed = self._text_count = self._spoken = 0

    def _text_turn(self) -> list[int]:
        return [self._text.popleft() for _ in range(TEXT_TURN)]

    def resume(self) -> bool:
        closed = self.line.closed  # read first: ids may arrive at any moment before it is set
        while self.line.ids:
            self._text.append(self.line.ids.popleft())
            self._text_count += 1
            while self._prompt_speech and len(self._text) >= TEXT_TURN:
                self._held += self._text_turn() + self._prompt_speech[:SPEECH_TURN]
                del self._prompt_speech[:SPEECH_TURN]
            if self._prompt_speech or (self._history and len(self._text) < TEXT_TURN):
                continue
            if self._history:
                self._held = self._text_turn()
            return self._feed(self._held, self._turn, banned=1)
        if not closed:
            return False
        self.keeps_state = False
        # Upstream sets no limit here. This one is far above any natural length.
        limit = MOST_PER_TEXT_TOKEN * (self._text_count + len(self._prompt_text))
        return self._feed([*self._held, *self._text, ~self.config.task], limit, banned=0)

    def _feed(self, inputs: list[int], steps: int, banned: int) -> bool:
        self.inputs = inputs
        self._fed += len(inputs)
        self._ordered = len(self.picks)
        self.length, self.steps_left = self._fed + self._spoken, min(steps, self._room - self._spoken)
        self._bans = np.full(self._ordered + self.steps_left, banned, np.int32)
        return True

    def left_scheduler(self) -> None:
        """Any stop inside a turn asks for more text; upstream fails on all but the id meant for that."""
        spoken = sum(pick < self.config.speech_tokens for pick in self.picks)
        if spoken > self._spoken:
            self._held = _speech(self._history[-1:])  # fed already, but upstream feeds it again when the text ends
        self._spoken, self._turn = spoken, SPEECH_TURN
        self._history.append(self.config.fill)
        self.finished = not self.keeps_state or spoken >= self._room
        self.truncated = self.finished and not self._stopped
