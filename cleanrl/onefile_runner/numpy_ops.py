"""NumPy's versions of the torch operations that small policies use. Each takes its arguments as ATen does.

Random numbers still come from torch's generator, drawn as torch itself draws them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

aten = torch.ops.aten


def normal_noise(shape: Any) -> np.ndarray:
    return torch.empty(shape).normal_().numpy()


def draw_one(probabilities: np.ndarray, count: int, _with_replacement: bool = False) -> np.ndarray:
    """Of several exponential clocks, the one that rings first is a sample in proportion to their rates."""
    if count != 1:
        raise NotImplementedError
    return (probabilities / torch.empty(probabilities.shape).exponential_().numpy()).argmax(-1, keepdims=True)


def log_sum_exp(values: np.ndarray, dims: list[int], keepdim: bool = False) -> np.ndarray:
    (dim,) = dims
    return np.logaddexp.reduce(values, dim, keepdims=keepdim)


def log_softmax(values: np.ndarray, dim: int, _half_to_float: bool) -> np.ndarray:
    return values - np.logaddexp.reduce(values, dim, keepdims=True)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * values)  # in this form it cannot overflow


def clamp(values: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
    values = values if low is None else np.maximum(values, low)
    return values if high is None else np.minimum(values, high)


def softplus(values: np.ndarray) -> np.ndarray:
    return np.logaddexp(values, 0)


def total(values: np.ndarray, dims: list[int], keepdim: bool = False) -> np.ndarray:
    return np.add.reduce(values, tuple(dims) or None, keepdims=keepdim)


def mean(values: np.ndarray, dims: list[int], keepdim: bool = False) -> np.ndarray:
    sums = total(values, dims, keepdim)
    return sums * (sums.size / values.size)


def variance(values: np.ndarray, dims: list[int], *, correction: float = 1, keepdim: bool = False) -> np.ndarray:
    deviations = values - mean(values, dims, keepdim=True)
    sums = total(deviations * deviations, dims, keepdim)
    return sums / (values.size / sums.size - correction)


def layer_norm(values: np.ndarray, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[np.ndarray, ...]:
    dims = list(range(-len(shape), 0))
    center = mean(values, dims, keepdim=True)
    deviations = values - center
    scale = (mean(deviations * deviations, dims, keepdim=True) + eps) ** -0.5
    return deviations * scale * (1 if weight is None else weight) + (0 if bias is None else bias), center, scale


def sliced(values: np.ndarray, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> np.ndarray:
    return values[(slice(None),) * (dim % values.ndim) + (slice(start, end, step),)]


def split(values: np.ndarray, size: int, dim: int = 0) -> list[np.ndarray]:
    return [sliced(values, dim, start, start + size) for start in range(0, values.shape[dim], size)]


def in_place(operation: Callable[..., Any]) -> Callable[..., np.ndarray]:
    def overwrite(target: np.ndarray, *others: Any) -> np.ndarray:
        target[...] = operation(target, *others)
        return target

    return overwrite


def lerp(start: np.ndarray, end: np.ndarray, weight: Any) -> np.ndarray:
    return start + weight * (end - start)


# The result of one of these shares the memory of its argument. So that of a weight is made once, and follows it.
VIEWS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: lambda values: values,
    aten.detach.default: lambda values: values,
    aten.t.default: lambda values: values.T,
    aten.transpose.int: lambda values, first, second: values.swapaxes(first, second),
    aten.permute.default: lambda values, order: values.transpose(order),
    aten.expand.default: lambda values, shape: (
        values if values.shape == tuple(shape) else np.broadcast_to(values, shape)
    ),
    aten.unsqueeze.default: np.expand_dims,
    aten.squeeze.dim: lambda values, dim: values.squeeze(dim) if values.shape[dim] == 1 else values,
    aten.view.default: lambda values, shape: values.reshape(shape),
    aten._unsafe_view.default: lambda values, shape: values.reshape(shape),
    aten.slice.Tensor: sliced,
    aten.select.int: lambda values, dim, index: values[(slice(None),) * (dim % values.ndim) + (index, ...)],
}

# A keyword that a function here lacks, such as `alpha`, is an error, and then the script's own code runs instead.
OPERATIONS: dict[Any, Callable[..., Any]] = VIEWS | {
    aten.addmm.default: lambda bias, inputs, weight: inputs.dot(weight) + bias,
    aten.mm.default: np.dot,
    aten.add.Tensor: np.add,
    aten.sub.Tensor: np.subtract,
    aten.rsub.Scalar: lambda values, number: number - values,
    aten.mul.Tensor: np.multiply,
    aten.div.Tensor: np.divide,
    aten.neg.default: np.negative,
    aten.reciprocal.default: lambda values: 1 / values,
    aten.pow.Tensor_Scalar: np.power,
    aten.sqrt.default: np.sqrt,
    aten.rsqrt.default: lambda values: values**-0.5,
    aten.exp.default: np.exp,
    aten.log.default: np.log,
    aten.tanh.default: np.tanh,
    aten.sigmoid.default: sigmoid,
    aten.relu.default: lambda values: np.maximum(values, 0),
    aten.softplus.default: softplus,
    aten.clamp.default: clamp,
    aten.clamp.Tensor: clamp,
    aten.minimum.default: np.minimum,
    aten.maximum.default: np.maximum,
    aten.lerp.Tensor: lerp,
    aten.sum.dim_IntList: total,
    aten.mean.dim: mean,
    aten.var.correction: variance,
    aten.argmax.default: lambda values, dim=None, keepdim=False: values.argmax(dim, keepdims=keepdim),
    aten.logsumexp.default: log_sum_exp,
    aten._log_softmax.default: log_softmax,
    aten._softmax.default: lambda *arguments: np.exp(log_softmax(*arguments)),
    aten.native_layer_norm.default: layer_norm,
    aten.cat.default: np.concatenate,
    aten.stack.default: np.stack,
    aten.split.Tensor: split,
    aten.unsafe_split.Tensor: split,
    aten.clone.default: lambda values, **_layout: values.copy(),
    aten._to_copy.default: lambda values, **_layout: np.array(values),  # the program converts it to its recorded type
    aten.empty.memory_format: lambda shape, **_layout: np.empty(shape, np.float32),
    aten.multinomial.default: draw_one,
    aten.normal.Tensor_Tensor: lambda center, spread: center + spread * normal_noise(center.shape),
    aten.randn.default: lambda shape, **_layout: normal_noise(shape),
    aten.randn_like.default: lambda values, **_layout: normal_noise(values.shape),
    aten.normal_.default: in_place(lambda values: normal_noise(values.shape)),
    aten.add_.Tensor: in_place(np.add),
    aten.mul_.Tensor: in_place(np.multiply),
    aten.lerp_.Tensor: in_place(lerp),
    aten.copy_.default: in_place(lambda _target, source: source),
    aten.tanh_.default: in_place(np.tanh),
    aten.sigmoid_.default: in_place(sigmoid),
}
