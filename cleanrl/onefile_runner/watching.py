"""Notices when anything changes that a trace of acting has taken for granted."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

from torch import Tensor, nn

from .c_source import Unsupported

LIBRARIES = ("torch", "numpy", "builtins", "math", "typing", "collections", "functools")
# A value of these kinds cannot change, or its changes show in the trace or in a module's attributes.
FIXED = (NoneType, Number, str, bytes, ModuleType, type, FunctionType, BuiltinFunctionType, Tensor, nn.Module)


class Watch:
    """Over dicts and lists, the variables in `cells`, and where `weights` lie, which `p.data = ...` changes."""

    def __init__(self, tables: Iterable[Any] = (), weights: Iterable[Tensor] = (), cells: Iterable[Any] = ()) -> None:
        self.tables, self.weights, self.cells = list(tables), list(weights), list(cells)
        self.copies = [table.copy() for table in self.tables]
        self.contents = [cell.cell_contents for cell in self.cells]
        self.addresses = [*map(Tensor.data_ptr, self.weights)]

    def has_seen_a_change(self) -> bool:
        try:
            return (
                self.tables != self.copies
                or [*map(Tensor.data_ptr, self.weights)] != self.addresses
                or [cell.cell_contents for cell in self.cells] != self.contents
            )
        except (RuntimeError, ValueError):  # a tensor or an array has been replaced, and `!=` went into it
            return True


def attributes_of(modules: Iterable[nn.Module]) -> list[dict]:
    tables = [(vars(module), module._modules, module._parameters, module._buffers) for module in modules]
    return [table for group in tables for table in group if table]


def is_the_users(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in LIBRARIES


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def undecorated(value: Any) -> Any:
    """The plain function behind a method, a property or a decorator. Any other value is returned as it is."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    elif isinstance(value, property):
        value = value.fget
    return inspect.unwrap(value) if isinstance(value, FunctionType) else value


def watch_over(acting: Callable, run: Any, called: set[nn.Module], weights: list[Tensor]) -> Watch:
    """Follow the names in the user's code, from `acting` on, and watch all that they lead to.

    Raises `Unsupported` at an object whose changes could not be seen, such as `run` or a generator.
    """
    holders = [module for module in run.agent.modules() if not called.isdisjoint(module.modules())]
    modules = {run.agent, *holders, *called}
    tables: dict[int, Any] = {id(table): table for table in attributes_of(modules)}
    cells: list[Any] = []
    scopes = [vars(module) for module in run.agent.modules()]
    scopes += [vars(kind) for module in run.agent.modules() for kind in type(module).__mro__ if is_the_users(kind)]
    pending, seen = [acting, *[type(module).forward for module in called]], {}
    while pending:
        value = undecorated(pending.pop())
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType) and is_the_users(value):
            own_cells, names = value.__closure__ or (), names_in(value.__code__)
            tables[id(value.__globals__)] = value.__globals__
            cells += own_cells
            pending += [cell.cell_contents for cell in own_cells]
            pending += [scope[name] for scope in [value.__globals__, *scopes] for name in names if name in scope]
        elif isinstance(value, type) and is_the_users(value) and not issubclass(value, nn.Module):
            pending += [method for method in vars(value).values() if isinstance(method, FunctionType)]
        elif isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif value is run.args:
            tables[id(value)] = vars(value)
        elif isinstance(value, tuple | list | dict):
            pending += value.values() if isinstance(value, dict) else value
            tables |= {} if isinstance(value, tuple) else {id(value): value}
        elif not isinstance(value, FIXED):
            raise Unsupported(f"it reads a {type(value).__name__}")
    return Watch(tables.values(), weights, cells)
