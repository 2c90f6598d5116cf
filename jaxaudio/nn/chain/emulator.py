"""Running a kernel's PTX with NumPy, so that it is tested without a GPU.

All blocks move in step, and the workers and loaders take turns whenever one has to wait. It refuses what a card would
punish only sometimes: an access that is misaligned or outside its array, a race in shared memory, or an endless wait.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxaudio.nn.chain.ptx import Address, Code, Instruction, Scope, Value

_TYPES: dict[str, Any] = {"f32": np.float32, "s32": np.int32, "b32": np.int32, "u32": np.uint32, "pred": np.bool_}
_TYPES |= {"s64": np.int64, "b64": np.int64, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "lt", "gt", "ge", "eq")},
    **{"shl": operator.lshift, "shr": operator.rshift, "hi": lambda a, b: (a.astype(np.uint64) * b >> 32).astype("u4")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.fmin, "max": np.fmax},
    **{"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "sin": np.sin, "cos": np.cos, "mov": np.asarray},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
}
_NAN = np.int32(2**31 - 1).view(np.float32)  # the only one that the card's arithmetic gives
_APART = 1 << 32  # arrays, in the address space


def _halves(words: np.ndarray, dtype: Any) -> np.ndarray:
    return np.ascontiguousarray(words)[..., None].view(dtype)


def _word(halves: np.ndarray, dtype: Any) -> np.ndarray:
    return halves.astype(dtype).view(np.int32)[..., 0]


class _Card:
    def __init__(self, arrays: Sequence[np.ndarray], blocks: int, shared_bytes: int) -> None:
        self.arrays = [array.reshape(-1).view(np.uint8) for array in arrays]
        self.shared = np.full((blocks, shared_bytes), 0xFF, np.uint8)
        self.touched: dict[str, set[int]] = {"ld": set(), "st": set()}  # words of the first block, since a barrier
        self.barriers: dict[tuple[int, ...], list[int]] = {}  # arrivals needed, those so far, and phases completed
        self.steps = 0


class _Threads:
    """Some of each block's threads. A register is [blocks, threads]."""

    def __init__(self, card: _Card, threads: np.ndarray, registers: dict[str, np.ndarray]) -> None:
        self._card, self._threads, self.registers = card, threads, registers
        self._shape = len(card.shared), len(threads)
        self._blocks = np.broadcast_to(np.arange(len(card.shared))[:, None], self._shape)

    def get(self, operand: Any, dtype: Any = None) -> np.ndarray:
        operand = operand.value if isinstance(operand, Address) else operand
        if isinstance(operand, Value):
            return self.registers[operand.name].view(dtype or _TYPES[operand.kind])
        if isinstance(operand, float):
            return np.full(self._shape, operand, np.float32).view(dtype)
        if isinstance(operand, str):
            special = {"%tid.x": self._threads, "%ctaid.x": self._blocks}
            operand = special[operand] if operand in special else int(operand[1:]) * _APART
        return np.broadcast_to(operand, self._shape).astype(dtype)

    def _set(self, target: Value, values: np.ndarray, active: np.ndarray) -> None:
        if target.name in self.registers and not active.all():
            values = np.where(active, values, self.get(target, values.dtype))
        self.registers[target.name] = values

    def run(self, body: list[Any], active: np.ndarray) -> Iterator[None]:
        """It yields whenever it waits."""
        for item in body:
            if isinstance(item, Instruction):
                self._execute(item, active if item.guard is None else active & self.get(item.guard))
            elif item.kind == "when":
                if (chosen := active & self.get(item.condition)).any():
                    yield from self.run(item.body, chosen)
            else:
                yield from self.run(item.body, active)
                while (again := active & self.get(item.condition)).any():
                    if item.kind == "until":
                        yield
                    yield from self.run(item.body, again)
                self._card.steps += 1

    def _execute(self, instruction: Instruction, active: np.ndarray) -> None:
        words, operands = instruction.name.split("."), instruction.operands
        if words[0] in ("ld", "st", "red", "cp", "mbarrier", "mma"):
            getattr(self, f"_{words[0]}")(words, active, *operands)
        elif instruction.name == "bar.sync":
            self._card.touched = {"ld": set(), "st": set()}
        elif instruction.results:
            self._set(operands[0], self._computed(words, *operands[1:]), active)

    def _computed(self, words: list[str], *operands: Any) -> np.ndarray:
        name, kind = words[words[0] == "setp" or words[1] == "hi"], words[-1]
        if name == "createpolicy":
            return self.get(0, np.int64)
        if name == "selp":
            return np.where(self.get(operands[2]), *(self.get(each, _TYPES[kind]) for each in operands[:2]))
        if name == "cvt":
            return self._converted(words[-2], kind, *operands)
        values = [self.get(each, _TYPES.get(kind, np.int32)) for each in operands]
        if name == "shfl":
            return values[0][:, np.arange(self._shape[1]) ^ operands[1]]
        if name == "prmt":
            both = np.concatenate([_halves(each, np.uint8) for each in values[:2]], axis=-1)
            return _word(np.take(both, [operands[2] >> shift & 7 for shift in (0, 4, 8, 12)], axis=-1), np.uint8)
        if kind.endswith("x2"):
            dtype = np.uint16 if kind == "u16x2" else ml_dtypes.bfloat16
            return _word(_PLAIN[name](*(_halves(each, dtype).astype(np.float32) for each in values)), dtype)
        result = _PLAIN[name](*values)
        return np.where(np.isnan(result), _NAN, result) if result.dtype == np.float32 else result

    def _converted(self, to: str, kind: str, *operands: Any) -> np.ndarray:
        if kind == "f16":
            return _halves(self.get(operands[0]), np.float16)[..., 0].astype(np.float32)
        if to.endswith("x2"):
            return _word(np.stack([self.get(each) for each in operands[::-1]], axis=-1), _TYPES[to[:-2]])
        return np.rint(self.get(operands[0])) if to == kind else self.get(operands[0]).astype(_TYPES[to])

    def _memory(self, words: list[str], address: Address, active: np.ndarray, count: int) -> tuple[np.ndarray, Any]:
        """An array, and the indices [active threads, count] into it."""
        size, at = int(words[-1][1:]) // 8, self.get(address)[active].astype(np.int64)
        assert not (at % (size * count)).any(), "a misaligned access"
        if "shared" in words:
            memory, touched = self._card.shared, self._card.touched
            assert ((at >= 0) & (at < memory.shape[1])).all(), "an access outside shared memory"
            own = set((at[self._blocks[active] == 0] // 16).tolist())
            assert own.isdisjoint(touched["st" if words[0] == "ld" else "ld"]), "a race in shared memory"
            touched[words[0]] |= own
            at += self._blocks[active] * memory.shape[1]
        else:
            (number,) = set(np.unique(at // _APART)) or {1}
            memory, at = self._card.arrays[number - 1], at % _APART
        return memory.reshape(-1).view(f"u{size}"), at[:, None] // size + np.arange(count)

    def _ld(self, words: list[str], active: np.ndarray, targets: list[Value], address: Address) -> None:
        memory, indices = self._memory(words, address, active, len(targets))
        for target, column in zip(targets, memory[indices].T, strict=True):
            values = np.zeros(self._shape, f"u{max(4, memory.itemsize)}")
            values[active] = column
            self._set(target, values, active)

    def _st(self, words: list[str], active: np.ndarray, address: Address, values: list[Value]) -> None:
        memory, indices = self._memory(words, address, active, len(values))
        memory[indices] = np.stack([self.get(value, f"u{max(4, memory.itemsize)}")[active] for value in values], -1)

    def _red(self, words: list[str], active: np.ndarray, address: Address, term: int) -> None:
        np.add.at(*self._memory(words, address, active, 1), term)

    def _each(self, active: np.ndarray, *operands: Any) -> Iterator[tuple[int, ...]]:
        columns = (
            self._blocks,
            *(self.get(operand, None if isinstance(operand, Value | Address) else int) for operand in operands),
        )
        return zip(*(column[active].tolist() for column in columns), strict=True)

    def _cp(self, words: list[str], active: np.ndarray, *operands: Any) -> None:
        for block, target, source, size in self._each(active, *operands[:3]):
            assert not (target | source | size) % 16, "a misaligned copy"
            array = self._card.arrays[source // _APART - 1]
            self._card.shared[block, target : target + size] = array[source % _APART :][:size].reshape(size)

    def _mbarrier(self, words: list[str], active: np.ndarray, *operands: Any) -> None:
        barriers = self._card.barriers
        if words[1] == "init":
            barriers |= {(block, at): [count, 0, 0] for block, at, count in self._each(active, *operands)}
        elif words[1] == "arrive":
            for key in self._each(active, operands[1]):
                needed, arrived, phases = barriers[key]
                barriers[key] = [needed, (arrived + 1) % needed, phases + (arrived + 1) // needed]
        else:
            keys, inverse = np.unique(self._blocks * _APART + self.get(operands[1]), return_inverse=True)
            completed = np.array([barriers[divmod(key, _APART)][2] for key in keys.tolist()])[inverse]
            self._set(operands[0], completed.reshape(self._shape) % 2 != self.get(operands[2]), active)

    def _mma(self, words: list[str], active: np.ndarray, *operands: list[Value]) -> None:
        """Lane 4g + t has two neighbours from each 8 x 8 part: in row g of `a`, or in column g of `b`."""

        def parts(values: list[Value]) -> list[np.ndarray]:
            halves = (_halves(self.get(value, np.int32), _TYPES[words[-2]]) for value in values)
            return [half.astype(np.float32).reshape(-1, 8, 8) for half in halves]

        a, b = parts(operands[1]), [part.swapaxes(1, 2) for part in parts(operands[2])]
        products = [(a[half] @ b[0] + a[half + 2] @ b[1]).reshape(*self._shape, 2) for half in range(2)]
        for index, (target, start) in enumerate(zip(operands[0], operands[3], strict=True)):
            self._set(target, self.get(start) + products[index // 2][..., index % 2], active)


def emulate(code: Code, arrays: Sequence[np.ndarray], blocks: int, threads: int, shared_bytes: int) -> None:
    """Changes `arrays` in place. The `code` ends in two branches, which different warps take."""
    card, everyone = _Card(arrays, blocks, shared_bytes), np.ones((blocks, threads), bool)
    whole, roles = _Threads(card, np.arange(threads), {}), []
    with np.errstate(all="ignore"):
        list(whole.run(code.body[:-2], everyone))
        for branch in code.body[-2:]:
            assert isinstance(branch, Scope)
            (own,) = np.nonzero(whole.get(branch.condition)[0])
            registers = {name: np.take(values, own, axis=1) for name, values in whole.registers.items()}
            roles.append(_Threads(card, own, registers).run(branch.body, everyone[:, own]))
        while roles:
            before = card.steps
            roles = [role for role in roles if next(role, "done") is None]
            assert card.steps > before or not roles, "the kernel would wait for ever"
