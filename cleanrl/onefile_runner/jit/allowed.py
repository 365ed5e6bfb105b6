"""The allow-list: the parts of Python, NumPy and torch that code may use and still be replaced.

A function is on it if its result follows from its arguments, and all else that it does is either an operation that a
trace records or a change to those arguments. A class is on it if the same holds for its methods.
"""

import abc
import argparse
import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import operator
import sys
import sysconfig
import types
import typing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.installed import is_installed
from .tracing import Call, aten

# ---- Whose code is it? -----------------------------------------------------------------------------------------------

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
RUNNER = Path(__file__).parents[1]


@functools.cache
def is_library(module_name: str) -> bool:
    """Whether a module is judged by this list. Any other is the user's, and is judged by the lines that it runs."""
    package = module_name.partition(".")[0]
    if package in ("torch", "numpy"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (file is None or STANDARD_LIBRARY in Path(file).parents)


def is_library_class(kind: type) -> bool:
    """A class that a library makes on request, as `make_dataclass` does, names that library but is the user's."""
    is_made_in_python = "__dict__" in vars(kind) or "__dataclass_fields__" in vars(kind)
    is_published = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return is_library(kind.__module__) and (is_published or not is_made_in_python)


@functools.cache
def is_in_a_package(file: str) -> bool:
    """Whether a file belongs to a package that the user is unlikely to edit."""
    return RUNNER in Path(file).parents or is_installed(file)


# ---- Values ----------------------------------------------------------------------------------------------------------

NUMBERS = (int, float, np.integer, np.floating)
IMMUTABLE = (
    *NUMBERS,
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, complex, str, bytes, range, slice, enum.Enum),
    *(np.bool_, np.dtype, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(types.GenericAlias, types.UnionType, type(typing.Optional), type(typing.Literal[0])),  # in annotations
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
    type(dataclasses._HAS_DEFAULT_FACTORY),  # type: ignore[attr-defined]
)
# Besides torch's layers and distributions, an object may be of these classes, or of the user's subclasses of them.
TRANSPARENT_CLASSES = {object, abc.ABC, typing.Generic, types.SimpleNamespace, argparse.Namespace, tuple, torch.Size}
TRANSPARENT_CLASSES |= {list, dict, set, frozenset, collections.OrderedDict, collections.defaultdict, collections.deque}
TRANSPARENT_PACKAGES = ("torch.nn.modules.", "torch.distributions.", "torch.nn.utils.parametri")


def is_transparent(kind: type) -> bool:
    """Whether all the state of an object of this class lies in its attributes and items, where it can be watched."""
    for base in kind.__mro__:
        if is_library_class(base):
            if base not in TRANSPARENT_CLASSES and not base.__module__.startswith(TRANSPARENT_PACKAGES):
                return False
        elif any(isinstance(part, WRITTEN_IN_C) for part in vars(base).values()):
            return False
    return True


WRITTEN_IN_C = (types.WrapperDescriptorType, types.MethodDescriptorType, types.MemberDescriptorType)  # or `__slots__`

# ---- Functions and classes -------------------------------------------------------------------------------------------

NAMES = {
    builtins: """abs all any bool callable complex dict divmod enumerate filter float format frozenset int isinstance
        issubclass iter len list map max min next object pow range repr reversed round set slice sorted str sum super
        tuple type zip""",
    collections: "OrderedDict defaultdict deque",
    contextlib: "nullcontext",
    dataclasses: "asdict astuple fields replace",
    functools: "partial reduce",
    operator: "add sub mul truediv matmul neg and_ or_ getitem itemgetter",
    types: "SimpleNamespace",
    typing: "Any cast",
    np: """arange array asarray clip cumprod cumsum eye float32 float64 finfo full int64 interp linspace max mean min
        ndarray ones prod sum zeros""",
    torch: """Size Tensor FloatTensor LongTensor autocast device dtype enable_grad finfo iinfo no_grad set_grad_enabled
        get_default_dtype is_autocast_enabled is_grad_enabled is_tensor vmap""",
    torch.autograd: "Function backward grad",
    torch.compiler: "is_compiling",
    torch.func: "functional_call grad jacrev vjp",
    torch.nn.utils: "parameters_to_vector",
}
CALLABLES = {id(getattr(module, name)) for module, names in NAMES.items() for name in names.split()}
CALLABLES.add(id(tuple.__new__))  # which makes a NamedTuple
BY_NAME = (getattr, hasattr, setattr, vars)  # allowed, but then any attribute may be meant
ATTRIBUTES_BY_NAME = {"__dict__", "__getattr__", "__getattribute__", "__setattr__"}
SPECIAL_ATTRIBUTES = {"__call__", "__class__", "__getitem__", "__init__", "__name__", "__post_init__", "__qualname__"}

# All that these define is allowed.
MODULES = {"math", "itertools", "collections.abc", "torch.functional", "torch.nn.functional", "torch.nn.parameter"}
MODULES |= {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft", "torch.nn.utils.clip_grad"}
# These may be passed around or given to `getattr`. Of any other library, the code must name what it takes.
WHOLE_MODULES = {"math", "torch.nn", "torch.nn.functional", "torch.distributions", "torch.linalg", "torch.special"}
# A function that these have wrapped is judged by what it wraps.
DECORATORS = {"contextlib", "torch.utils._contextlib", "torch.amp.autocast_mode", "torch._functorch.apis"}
# These read attributes of the objects that they are given.
READERS = ("torch.nn.", "torch.distributions.", "dataclasses")


def module_of(value: Any) -> str:
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__", "")  # `functools.wraps` overwrites `__module__`
    return getattr(value, "__module__", None) or ""


def is_allowed_callable(value: Any) -> bool:
    """Whether a library's function or class is on the list."""
    if id(value) in CALLABLES or isinstance(value, np.ufunc):
        return True
    if isinstance(value, type) and issubclass(value, Exception):
        return True
    name = getattr(value, "__name__", "")
    if getattr(torch._C._VariableFunctions, name, None) is value:  # `torch.exp` and the like
        return not name.startswith("_") or name.startswith("_foreach_")
    if getattr(Tensor, name, None) is value:  # it is judged when it is called
        return True
    module = module_of(value)
    is_namedtuples_method = module == "collections" and isinstance(value, types.FunctionType)
    is_torch_functional = getattr(torch.nn.functional, name, None) is value and not name.startswith("_")
    return module in MODULES or module.startswith(TRANSPARENT_PACKAGES) or is_namedtuples_method or is_torch_functional


# ---- What is done to tensors -----------------------------------------------------------------------------------------

# A method or an attribute is allowed if it is one of torch's operations, or is named here.
TENSOR_METHODS = """
    T mT H bfloat16 bool byte char cpu cuda double float half int long short type type_as new_tensor
    shape ndim ndimension nelement dtype device layout grad grad_fn requires_grad _base _is_view
    is_cpu is_cuda is_meta is_mps is_nested is_quantized is_sparse is_xla
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __matmul__ __rmatmul__
    __truediv__ __div__ __rdiv__ __idiv__ __floordiv__ __rfloordiv__ __mod__ __rmod__ __pow__ __rpow__ __ipow__
    __neg__ __abs__ __invert__ __and__ __rand__ __iand__ __or__ __ror__ __ior__ __xor__ __rxor__ __ixor__
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __getitem__ __setitem__ __len__ __iter__ __reversed__ __hash__
    __bool__
"""
OPERATIONS_WITH_HIDDEN_STATE = {"_version", "retain_grad", "set_", "storage_offset"}
SETTABLE = {"grad", "requires_grad"}
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}  # which read the numbers out of a list of tensors


@functools.cache
def is_allowed_on_a_tensor(name: str) -> bool:
    is_operation = not name.startswith("__") and hasattr(aten, name)
    return name in TENSOR_METHODS.split() or (is_operation and name not in OPERATIONS_WITH_HIDDEN_STATE)


def gives_python_a_value(call: Call) -> bool:
    """As `item()` does, and `if tensor:`. What Python then does with the value is not in the trace."""
    return isinstance(call.result, bool | int | float) or torch.Tag.data_dependent_output in call.operation.tags


def has_a_shape_that_depends_on_values(call: Call) -> bool:
    if call.operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in call.arguments[1])
    return torch.Tag.dynamic_output_shape in call.operation.tags
