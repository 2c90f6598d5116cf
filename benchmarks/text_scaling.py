"""How the time to prepare a text grows with its length, for prose and for the worst cases. It needs no model.

python benchmarks/text_scaling.py [CHARACTERS] [CASE ...]
"""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

from jaxaudio import SpeechRequest
from jaxaudio.models.script import FrontEnd
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.reading import as_spoken
from jaxaudio.text.splitting import has_speech, split_text

PROSE = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8")
LEXICON = Lexicon.of({f"the {'old ' * (index % 5)}name{index}": "someone" for index in range(10_000)})
REPEATED = {
    "prose": PROSE,
    "lexicon": PROSE + "the old old name7 and the old old old name. ",
    "numbers": "On March 5, 2021 we paid $4.50 for 12 kg at 9:30. ",
    "chinese": "雨停了，我们走了3.5公里。",
    "markdown": "## Plan\n\n**Bring** a [map](/map).\n\n- rope\n  - 5 m\n\n| a | b |\n|-|-|\n| c | d |\n\n",
    "pauses": 'Wait. <break time="1s"/> ',
    "pauses in markup": '- **5** <break time="1s"/> km\n',
    "sums": "1+2-",
    "named tags": "a <b> ",
    "lazy quotes": "> # a\nb\n",
    "open links": "[a](",
    "open brackets": "[a ",
    "open emphasis": "*a _b ",
    "open tags": '<a b="c ',
    "open comments": "a <!-- ",
    "definitions": "[a]: /b\n",
    "open titles": '[a]: /b "c\nd\n',
    "digits": "1",
    "dotted digits": "1.",
    "signs": "1-$",
    "one word": "a",
    "broken words": "a-\n",
}
NESTED = {
    "nested quotes": ("> ", ""),
    "nested lists": ("- ", ""),
    "nested emphasis": ("*a **b ", " b** a*"),
    "nested links": ("[", "](/a)"),
    "nested images": ("![", "](/a)"),
    "nested html": ("<div>", "</div>"),
}


def text_of(case: str, characters: int) -> str:
    if case == "indented lists":
        return "".join(f"{'  ' * level}- item\n" for level in range(int(characters**0.5)))
    opening, closing = NESTED.get(case) or (REPEATED[case], "")
    count = -(-characters // len(opening + closing))
    return f"{opening * count}end{closing * count} 1"


def prepare(text: str, lexicon: Lexicon | None) -> None:
    for passage in FrontEnd(SpeechRequest(lexicon=lexicon), None).read(text)[0]:
        if has_speech(passage):
            split_text(passage, len, 200)


def seconds(work: Callable[[], object], repeats: int) -> float:
    gc.collect()
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def measure(case: str, characters: int) -> None:
    """The short text runs ten times over, so that both timings are equally exposed to noise."""
    lexicon = LEXICON if case == "lexicon" else None
    short, long = text_of(case, characters), text_of(case, 10 * characters)
    runs = [
        (seconds(lambda: prepare(short, lexicon), 10), seconds(lambda: prepare(long, lexicon), 1)) for _ in range(3)
    ]
    fast, slow = map(min, zip(*runs, strict=True))
    growth = slow / fast * 10 * len(short) / len(long)
    print(f"{case:16} {fast * 1e3:8.1f} ms {slow * 1e3:8.1f} ms {growth:5.1f} times", flush=True)


def main() -> None:
    for case in sys.argv[2:] or [*REPEATED, *NESTED, "indented lists"]:
        measure(case, int(sys.argv[1]) if sys.argv[1:] else 10_000)
    lines = PROSE.splitlines()
    each = seconds(lambda: [as_spoken(line, "en") for line in lines], 100) / len(lines)
    print(f"Reading one plain sentence takes {each * 1e6:.1f} µs.")


if __name__ == "__main__":
    main()
