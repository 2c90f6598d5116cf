"""The shared transformer against `transformers`, on trained weights. They have the outliers that random ones lack.

SmolLM2 has the layer of CosyVoice3 and YuE2, less the QKV bias and the head norms.
"""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from jaxaudio.nn.attention import causal, within
from jaxaudio.nn.block import Heads
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.qwen import QwenShape, qwen_block
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.ladder import stacked
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights

pytestmark = pytest.mark.peers

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SHAPE, LAYERS = QwenShape(576, 1536, Heads(9, 3, 64, 1e5), 1e-5), 30
TEXTS = [
    "The ferry leaves the north pier at a quarter past seven, and the crossing takes about fifty minutes in calm "
    "weather. Passengers with bicycles should board first and leave them on the lower deck. In winter the last boat "
    "returns before dark, so anyone who plans to walk around the island ought to start early, carry some water, and "
    "keep an eye on the time. There is one shop near the harbour, and it closes at noon on Sundays.",
    "To make bread you need only flour, water, salt and yeast. Mix them in a large bowl, cover it with a cloth, and "
    "let the dough rise until it has doubled in size. Then shape the loaf and bake it in a hot oven for forty minutes.",
    "Sound is a wave of pressure that travels through the air. A microphone turns it into a voltage, which a computer "
    "measures many thousands of times each second. The highest frequency that can be recorded is half of that rate. "
    "Since people hear up to about 20,000 hertz, most music is sampled 44,100 or 48,000 times a second.",
    '"Have you seen my keys?" she asked. He looked up from his book and pointed at the kitchen table, where they had '
    "been lying all morning under a pile of letters. She laughed, put on her coat, and promised to be home for dinner.",
    "The committee met on Tuesday to discuss the new library. Several members argued that the old building could be "
    "repaired for half the price, while others pointed out that its roof had already been replaced twice. After two "
    "hours they agreed to ask for a second survey, and to put the question to the town in the spring.",
    "A hash table stores each key in a slot chosen by a function of the key. When two keys fall in the same slot, the "
    "table must keep both, either in a list or in the next free place. As it fills, look-ups slow down, so most "
    "implementations double their size once about two thirds of the slots are taken.",
    "Rain will spread from the west during the morning, turning heavy over the hills by midday. Winds may reach sixty "
    "kilometres an hour along the coast. The evening should be drier, with clear spells and a touch of frost in "
    "sheltered valleys. Saturday looks cold but bright.",
    "Bees find their way home by the sun, even when it is hidden behind clouds. A worker that has found flowers "
    "returns to the hive and dances on the comb. The angle of her dance tells the others which way to fly, and its "
    "length tells them how far. In a good summer, one colony can gather far more honey than it needs.",
    "Thank you for your letter of the ninth of March. We are sorry that the lamp arrived broken, and we have sent "
    "another today at no charge. You do not need to return the first one. If the parcel has not reached you within a "
    "week, please call us and quote the number at the top of this page.",
    "The old man pushed the boat into the water before anyone else was awake. Mist lay on the lake, and he could hear "
    "the geese but not see them. He rowed slowly to the place where the reeds ended, let down his line, and poured "
    "himself some tea. Nothing bit for an hour, which suited him well enough.",
    "Before printing, every book had to be copied by hand, and a single volume could take a year. Movable type made "
    "it possible to produce hundreds of copies in a few weeks. Prices fell, more people learned to read, and ideas "
    "crossed borders faster than rulers could ban them.",
    "To find the area of a triangle, multiply the base by the height and divide by two. For example, a triangle with "
    "a base of 12 metres and a height of 5 metres has an area of 30 square metres. The rule holds whatever the shape, "
    "provided that the height is measured at a right angle to the base.",
    "The visitors scored first, against the run of play, when a long clearance bounced over the goalkeeper. The home "
    "side hit the post twice before the break and finally drew level with ten minutes left. Their coach said "
    "afterwards that a point was the least they deserved, but that the defence would have to improve.",
    "Most songs are built from a few chords that repeat. The verse tells the story, the chorus gives the listener "
    "something to remember, and a bridge offers a change before the end. When you are learning a new piece, practise "
    "it slowly, and only speed up once your fingers no longer hesitate.",
    "If you borrow money at a fixed rate, your payments stay the same for the whole term. At first most of each "
    "payment is interest, and only a little reduces the debt. Paying a small amount extra in the early years can "
    "therefore shorten the loan by a surprising margin, although some lenders charge a fee for it.",
    "Plant tomatoes outside only when the nights are warm. They like deep soil, plenty of sun and regular watering, "
    "and tall kinds need a stake. Pinch out the side shoots every week. Any fruit that is still green in autumn will "
    "ripen indoors, in a drawer or a paper bag.",
]
STEPS = 40  # the last tokens of each text are decoded one by one, after a prefill of the rest
PREFILL, CAPACITY = 64, 128


class Body(nnx.Module):
    def __init__(self, weights):
        blocks = [qwen_block(weights["layers"][index], SHAPE) for index in range(LAYERS)]
        self.transformer = Transformer("lm", SHAPE.heads, blocks)
        self.norm = RMSNorm(weights["norm"], SHAPE.width, SHAPE.eps)

    def cached(self, x, cache, starts):
        x, cache = self.transformer(x, cache, starts)
        return self.norm(x), cache

    def whole(self, x, lengths):
        visible = causal(within(lengths, x.shape[1]))
        return self.norm(self.transformer.teacher_forced(x, 0 * lengths, visible)[0])


class Reference(NamedTuple):
    tensors: dict
    inputs: list  # each text's embeddings
    logits: np.ndarray  # of all the texts, end to end

    def read(self, tensor):
        return self.tensors[tensor.name]

    def logits_of(self, rows):
        """The head is the table of embeddings, and stays in float32."""
        return np.concatenate(rows) @ self.tensors["embed_tokens.weight"].T


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    folder = snapshot_download(MODEL, revision=REVISION, allow_patterns=["config.json", "tokenizer.json", "model.*"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = [each.ids for each in Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(TEXTS)]
    assert len(set(map(len, ids))) > 1
    with torch.no_grad():
        logits = np.concatenate([model(torch.tensor([row])).logits[0].numpy() for row in ids])
    tensors = {name: tensor.numpy() for name, tensor in model.model.state_dict().items()}
    return Reference(tensors, [tensors["embed_tokens.weight"][row] for row in ids], logits)


def decoded(reference, storage):
    """As the engine does it on a CPU: a padded prefill for each row, then steps of all the rows together."""
    body = storage.freeze(Body(Weights.abstract()))
    run = jax.jit(Body.cached, donate_argnums=2)
    starts = np.array([len(x) - STEPS for x in reference.inputs], np.int32)
    rows, caches = [], []
    for x, count in zip(reference.inputs, starts, strict=True):
        blank = body.transformer.blank_cache(1, CAPACITY)
        hidden, cache = run(body, stacked([x[:count]], 1, PREFILL), blank, np.zeros(1, np.int32))
        rows.append([np.asarray(hidden, np.float32)[0, :count]])
        caches.append(cache)
    cache = jax.tree.map(lambda *leaves: jax.device_put(np.concatenate(leaves)), *caches)
    for step in range(STEPS):
        hidden, cache = run(body, np.stack([x[step - STEPS, None] for x in reference.inputs]), cache, starts + step)
        for row, new in zip(rows, np.asarray(hidden, np.float32), strict=True):
            row.append(new)
    return reference.logits_of(list(map(np.concatenate, rows)))


def whole(reference, read):
    """The plain network, on one padded batch."""
    lengths = np.array(list(map(len, reference.inputs)), np.int32)
    x = stacked(reference.inputs, len(lengths), lengths.max())
    hidden = np.asarray(jax.jit(Body.whole)(Body(Weights(read)), x, lengths))
    return reference.logits_of([row[:count] for row, count in zip(hidden, lengths, strict=True)])


def assert_agree(expected, logits, floor_db, least_top_1):
    snr, top_1 = snr_db(expected, logits), np.mean(logits.argmax(-1) == expected.argmax(-1))
    print(f"{snr:.1f} dB, and {top_1:.1%} top-1 over {len(logits)} tokens")
    assert snr >= floor_db
    assert top_1 >= least_top_1


def test_the_plain_network(reference):
    assert_agree(reference.logits, whole(reference, reference.read), 100, 0.99)


def test_cached_and_batched_decoding(reference):
    assert_agree(reference.logits, decoded(reference, Storage("f32", reference.read)), 100, 0.99)


def test_batched_int8(reference):
    # Where two tokens are nearly tied, the rounding of the weights picks the other. Plain rows of int8 reach 94.8%.
    assert_agree(reference.logits, decoded(reference, Storage("int8", reference.read)), 33, 0.958)


@pytest.fixture(scope="module")
def q4_0(reference):
    """The SNR and the top-1 agreement with the same matrices in llama.cpp's format, which also takes 4.5 bits."""
    import gguf

    def read(tensor):
        values, kind = reference.read(tensor), gguf.GGMLQuantizationType.Q4_0
        return gguf.dequantize(gguf.quantize(values, kind), kind) if values.ndim == 2 else values

    logits = whole(reference, read)
    figures = snr_db(reference.logits, logits), np.mean(logits.argmax(-1) == reference.logits.argmax(-1))
    print("Q4_0: {:.1f} dB, and {:.1%} top-1".format(*figures))
    return figures


def test_batched_int4_is_closer_than_q4_0(reference, q4_0):
    assert_agree(reference.logits, decoded(reference, Storage("int4", reference.read)), *q4_0)
