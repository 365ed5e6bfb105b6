"""Writes the operations of a trace as loops in C.

The traced tensors themselves are the program's memory. So a view needs no code, and a weight is read where it lies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
C_TYPES = {torch.float32: "float", torch.float64: "double", torch.int64: "long long", torch.bool: "_Bool"}

# What each element of the result is, from the same element of each argument.
FORMULAS = {
    aten.add: "{0} + {1}",
    aten.sub: "{0} - {1}",
    aten.rsub: "{1} - {0}",
    aten.mul: "{0} * {1}",
    aten.div: "1.0f * {0} / {1}",
    aten.neg: "-{0}",
    aten.reciprocal: "1.0f / {0}",
    aten.pow: "pow({0}, {1})",
    aten.sqrt: "sqrt({0})",
    aten.rsqrt: "1 / sqrt({0})",
    aten.exp: "exp({0})",
    aten.log: "log({0})",
    aten.tanh: "quick_tanh({0})",
    aten.sigmoid: "0.5f + 0.5f * quick_tanh(0.5f * {0})",
    aten.relu: "{0} < 0 ? 0 : {0}",
    aten.softplus: "{0} > 20 ? {0} : log1p(exp({0}))",
    aten.clamp: "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}",
    aten.minimum: "{0} > {1} ? {1} : {0}",
    aten.maximum: "{0} < {1} ? {1} : {0}",
    aten.gt: "{0} > {1}",
    aten.bitwise_and: "{0} & {1}",
    aten.where: "{0} ? {1} : {2}",
    aten.clone: "{0}",
    aten._to_copy: "{0}",
}
FORMULAS |= {
    getattr(aten, f"{name}_"): FORMULAS[getattr(aten, name)] for name in ["add", "mul", "tanh", "sigmoid", "relu"]
}

# What becomes of each row `x` of `n` numbers, along the dimension that the operation names.
LOG_SUM_EXP = "{type} top = -INFINITY, sum = 0; EACH if ({x} > top) top = {x}; EACH sum += exp({x} - top);"
ROW_CODE = {
    aten.sum: "{type} sum = 0; EACH sum += {x}; {y} = sum;",
    aten.mean: "{type} sum = 0; EACH sum += {x}; {y} = sum / n;",
    aten.argmax: "{type} top = -INFINITY; {y} = 0; EACH if ({x} > top) {{ top = {x}; {y} = j; }}",
    aten.logsumexp: LOG_SUM_EXP + " {y} = top + log(sum);",
    aten._softmax: LOG_SUM_EXP + " EACH {y} = exp({x} - top) / sum;",
    aten._log_softmax: LOG_SUM_EXP + " EACH {y} = {x} - top - log(sum);",
}
STANDARDIZE = (
    "double mean = 0, spread = 0; EACH mean += {x}; mean /= n; EACH spread += ({x} - mean) * ({x} - mean);"
    " spread = sqrt(spread / n + {eps}); EACH {y} = ({x} - mean) / spread;"
)
HEAD = """
#include <tgmath.h>
#define EACH for (int j = 0; j < n; j++)

// Lambert's continued fraction, x / (1 + x^2 / (3 + x^2 / (5 + ...))). Unlike the library's, it vectorises.
static inline float quick_tanh(float x) {
    x = x < -9 ? -9 : x > 9 ? 9 : x;
    float above = 0, below = 1;
    for (int odd = 27; odd > 1; odd -= 2) {
        float next_below = odd * below + above;
        above = x * x * below;
        below = next_below;
    }
    float y = x * below / (below + above);
    return y < -1 ? -1 : y > 1 ? 1 : y;
}

void run(void *const *memory) {
"""
NO_CODE = {aten.empty, aten.scalar_tensor, aten._unsafe_view, aten.unsafe_split}  # nor has any other view
LAYOUT_OPTIONS = {"dtype", "layout", "device", "memory_format", "pin_memory"}  # the traced result shows their effect


class Unsupported(Exception):
    """The trace holds something that has no translation."""


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.memory: list[Tensor] = []  # the program gets the address of each
        self.draws: list[Callable[[], Any]] = []  # torch makes these first, just as it would have on the way
        self.products = 0  # multiplications in matrix products

    def text(self) -> str:
        return HEAD + "\n".join(self.lines) + "\n}\n"

    def add(self, operation: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        kind = operation.overloadpacket
        if operation.is_view or kind in NO_CODE:
            return
        if not options.keys() <= LAYOUT_OPTIONS:
            raise Unsupported(operation)
        match kind, arguments:
            case aten.clamp, (values, low, *high):
                limits = [-torch.inf if low is None else low, torch.inf if not high or high[0] is None else high[0]]
                self.elementwise(FORMULAS[kind], result, values, *limits)
            case _, _ if kind in FORMULAS and f"{{{len(arguments) - 1}}}" in FORMULAS[kind]:  # it uses every argument
                self.elementwise(FORMULAS[kind], result, *arguments)
            case _, (values, int(dim) | [int(dim)], *_) if kind in ROW_CODE:
                self.rowwise(ROW_CODE[kind], result, values, dim)
            case aten.copy_, (_, values):
                self.elementwise("{0}", result, values)
            case aten.addmm, (bias, left, right):
                self.matrix_product(result, left, right, bias)
            case aten.mm, (left, right):
                self.matrix_product(result, left, right, 0)
            case aten.index, (values, [None, Tensor() as columns]) if (
                values.dim() == 2 and columns.dtype == torch.int64
            ):
                indices = [f"i{dim}" for dim in range(result.dim())]
                count = values.shape[1]  # a negative index counts from the end, and none may leave the tensor
                column = f"({self.element(columns, indices[1:])} % {count} + {count}) % {count}"
                self.loop(result.shape, f"{self.element(result, indices)} = {self.element(values, ['i0', column])};")
            case aten.cat, (parts, *dim):
                places = result.split([part.size(*dim or [0]) for part in parts], *dim)
                for place, part in zip(places, parts, strict=True):
                    self.elementwise("{0}", place, part)
            case aten.native_layer_norm, (values, [_], Tensor() as weight, Tensor() as bias, eps):
                self.rowwise(STANDARDIZE.replace("{eps}", repr(eps)), result[0], values, -1)
                self.elementwise("{0} * {1} + {2}", result[0], result[0], weight, bias)
            case aten.multinomial, (probabilities, 1, *_):
                # Of several exponential clocks, the one that rings first is a sample in proportion to their rates.
                times = self.draw(probabilities, Tensor.exponential_)
                self.elementwise("{0} / {1}", times, probabilities, times)
                self.rowwise(ROW_CODE[aten.argmax], result, times, -1)
            case aten.normal, (Tensor() as mean, Tensor() as spread):
                self.elementwise("{0} + {1} * {2}", result, mean, spread, self.draw(result, Tensor.normal_))
            case ((aten.normal_ | aten.randn | aten.randn_like), (_,)):
                self.elementwise("{0}", result, self.draw(result, Tensor.normal_))
            case _:
                raise Unsupported(operation)

    def draw(self, like: Tensor, fill: Any) -> Tensor:
        noise = torch.empty_like(like)
        self.draws.append(lambda: fill(noise))
        return noise

    def element(self, tensor: Tensor, indices: Sequence[str]) -> str:
        if tensor.dtype not in C_TYPES or not tensor.is_cpu:
            raise Unsupported(tensor.dtype)
        self.memory.append(tensor)
        terms = [f"{index} * {stride}" for index, stride in zip(indices, tensor.stride(), strict=True)]
        return f"(({C_TYPES[tensor.dtype]} *) memory[{len(self.memory) - 1}])[{' + '.join(terms) or 0}]"

    def loop(self, shape: Sequence[int], body: str) -> None:
        heads = [f"for (int i{dim} = 0; i{dim} < {size}; i{dim}++) " for dim, size in enumerate(shape)]
        self.lines.append(f"{''.join(heads)}{{ {body} }}")

    def elementwise(self, formula: str, result: Tensor, *arguments: Any) -> None:
        indices = [f"i{dim}" for dim in range(result.dim())]
        precision = result.dtype if result.is_floating_point() else None
        # A number lies in memory too, so that another value of it needs no compiling.
        tensors = [value if isinstance(value, Tensor) else torch.tensor(value, dtype=precision) for value in arguments]
        elements = [self.element(tensor.expand(result.shape), indices) for tensor in tensors]
        self.loop(result.shape, f"{self.element(result, indices)} = {formula.format(*elements)};")

    def rowwise(self, code: str, result: Tensor, values: Tensor, dim: int) -> None:
        rows = values.movedim(dim, -1)
        results = (result if result.dim() == values.dim() else result.unsqueeze(dim)).movedim(dim, -1)
        indices = [f"i{dim}" for dim in range(rows.dim() - 1)]
        x = self.element(rows, [*indices, "j"])
        y = self.element(results, [*indices, "j" if "EACH {y} = " in code else "0"])
        number_type = "float" if values.dtype == torch.float32 else "double"
        self.loop(rows.shape[:-1], f"const int n = {rows.shape[-1]}; " + code.format(x=x, y=y, type=number_type))

    def matrix_product(self, result: Tensor, left: Tensor, right: Tensor, bias: Any) -> None:
        self.products += result.numel() * len(right)
        self.elementwise("{0}", result, bias)
        product = f"{self.element(left, ['i0', 'j'])} * {self.element(right, ['j', 'i1'])}"
        total = f"{C_TYPES[result.dtype]} sum = 0; EACH sum += {product};"
        self.loop(result.shape, f"const int n = {len(right)}; {total} {self.element(result, ['i0', 'i1'])} += sum;")
