"""The operations and memory traffic of one call, counted from its jaxpr.

XLA's own analysis counts a loop body once and leaves out library calls, which is most of the work here.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal

from jaxaudio.runtime.program import Variant

_VIEWS = {"reshape", "squeeze", "copy", "optimization_barrier"}
_PARTIAL_READS = {"gather", "dynamic_slice", "slice"}
_UPDATE_OPERAND = {"scatter": 2, "scatter-add": 2, "dynamic_update_slice": 1}
Origin = int | None  # which of the program's inputs a value is, or None for one that it computed


@dataclass(frozen=True)
class Cost:
    operations: dict[str, int]  # of products and convolutions, by operand type; a multiply-add is two
    bytes: int  # the least that must move: the part of each input that is used, once for each turn of a loop


def _size(variable: Any) -> int:
    return math.prod(variable.aval.shape)


def _bytes(variable: Any) -> int:
    return _size(variable) * variable.aval.dtype.itemsize


def _multiply_adds(equation: Any, products: set[Any]) -> int:
    name, inputs, params = equation.primitive.name, equation.invars, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return _size(equation.outvars[0]) * math.prod(inputs[0].aval.shape[axis] for axis in contracted)
    if name == "conv_general_dilated":
        per_output = _size(inputs[1]) // inputs[1].aval.shape[params["dimension_numbers"].rhs_spec[0]]
        return _size(equation.outvars[0]) * per_output // math.prod(params["lhs_dilation"])
    if name in ("reduce_sum", "reduce"):  # a matrix-vector product, written as a multiplication and a sum
        return sum(_size(terms) for terms in inputs if not isinstance(terms, Literal) and terms in products)
    if name.startswith("dot_product_attention_fwd"):  # cuDNN's, on [batch, time, heads, width]
        return 2 * _size(inputs[0]) * inputs[1].aval.shape[1]
    return 0


def _body(equation: Any) -> tuple[Any, int]:
    """The jaxpr that an equation runs, if any, and how many times. A loop of unknown length counts once."""
    params = {} if equation.primitive.name == "reduce" else equation.params  # its jaxpr only adds two values
    if "branches" in params:
        return max(params["branches"], key=lambda branch: len(branch.eqns)), 1
    body = next((params[key] for key in ("body_jaxpr", "jaxpr", "call_jaxpr") if params.get(key) is not None), None)
    return body, params["length"] if equation.primitive.name == "scan" else 1


class _Tally:
    def __init__(self, sizes: list[int]) -> None:
        self.operations: Counter[str] = Counter()
        self.bytes = 0
        self._sizes = sizes

    def loop(self, jaxpr: Any, origins: list[Origin], turns: int) -> list[Origin]:
        touched: Counter[int] = Counter()
        results = self._walk(jaxpr, origins, turns, touched)
        self.bytes += turns * sum(min(count, self._sizes[origin]) for origin, count in touched.items())
        return results

    def _walk(self, jaxpr: Any, origins: list[Origin], turns: int, touched: Counter[int]) -> list[Origin]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(reversed(jaxpr.invars), reversed(origins), strict=False))  # predicates come first
        products: set[Any] = set()

        def origins_of(variables: list[Any]) -> list[Origin]:
            return [None if isinstance(variable, Literal) else known.get(variable) for variable in variables]

        for equation in jaxpr.eqns:
            name, sources = equation.primitive.name, origins_of(equation.invars)
            body, repeats = _body(equation)
            reads = {index: _bytes(equation.invars[index]) for index, at in enumerate(sources) if at is not None}
            results: list[Origin] = []
            if body is not None and repeats == 1:
                results, reads = self._walk(body, sources, turns, touched), {}
            elif body is not None:
                results, reads = self.loop(body, sources, turns * repeats), {}
            elif name in _VIEWS:
                results, reads = sources, {}
            elif name in _UPDATE_OPERAND:
                results, reads[0] = sources[:1], _bytes(equation.invars[_UPDATE_OPERAND[name]])
            elif name in _PARTIAL_READS:
                reads[0] = _bytes(equation.outvars[0])
            elif name == "mul":
                products.update(equation.outvars)
            elif count := _multiply_adds(equation, products):
                self.operations[equation.invars[0].aval.dtype.name] += 2 * count * turns
            for index, count in reads.items():
                if (origin := sources[index]) is not None:
                    touched[origin] += count
            known.update(zip(equation.outvars, results, strict=False))
        return origins_of(jaxpr.outvars)


def jaxpr_cost(jaxpr: Any) -> Cost:
    tally = _Tally([_bytes(variable) for variable in jaxpr.jaxpr.invars])
    origins = tally.loop(jaxpr, list(range(len(jaxpr.jaxpr.invars))), 1)
    written = sum(_bytes(result) for result, at in zip(jaxpr.jaxpr.outvars, origins, strict=True) if at is None)
    return Cost(dict(tally.operations), tally.bytes + written)


def call_memory(variant: Variant) -> tuple[int, int]:
    """XLA's plan for a call: all the bytes that it holds, and the temporaries among them."""
    plan: Any = variant.compiled.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes, plan.temp_size_in_bytes
