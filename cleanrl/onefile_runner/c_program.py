"""Compiles a trace into one call of C. That takes a fraction of a second, where torch.compile takes many."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .c_source import Source, Unsupported
from .machine import compiler_name
from .signals import signals_held
from .tracing import Trace

MOST_PRODUCTS = 1_000_000  # beyond this many multiplications, torch's own matrix products are faster


@functools.cache
def build(source: str) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = str(Path(folder, "policy.so"))
        command = [compiler_name(), "-x", "c", "-", "-O3", "-fPIC", "-shared", "-fno-math-errno"]
        command += ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"]  # sums may go in any order
        command += ["-march=native"] if platform.machine() == "x86_64" else []
        try:
            with signals_held():
                subprocess.run(
                    [*command, "-o", library, "-lm"], input=source, text=True, capture_output=True, check=True
                )
            return ctypes.PyDLL(library).run  # it is over too soon to be worth letting other threads in
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unsupported(error) from None


class Program:
    """Repeats `trace` on other inputs, and returns what becomes of `output`. Raises `Unsupported` if it cannot."""

    def __init__(self, trace: Trace, output: Tensor) -> None:
        self.source = Source()  # which keeps the memory alive
        for call in trace.calls:
            self.source.add(*call)
        if self.source.products > MOST_PRODUCTS:
            raise Unsupported("too large")
        self.function = build(self.source.text())
        self.addresses = (ctypes.c_void_p * len(self.source.memory))(*map(Tensor.data_ptr, self.source.memory))
        self.inputs, self.output = [tensor.numpy() for tensor in trace.inputs], output.detach().numpy()

    def __call__(self, arrays: Sequence[Any]) -> np.ndarray:
        for place, array in enumerate(arrays):
            self.inputs[place][...] = array
        for draw in self.source.draws:
            draw()
        self.function(self.addresses)
        return self.output.copy()
