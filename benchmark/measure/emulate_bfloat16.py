"""Train a script with --bf16 on a CPU that has no bfloat16 instructions, to see what the rounding does to its score.

    python benchmark/measure/emulate_bfloat16.py SCRIPT [THE SCRIPT'S FLAGS]

Such instructions multiply bfloat16 numbers, add in float32, and round the sum. Torch's stand-in for them is up to fifty
times slower than a float32 product, so this does the same arithmetic with float32 kernels. It says nothing of speed.
"""

import importlib
import sys
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

PRODUCTS = ["mm", "addmm", "bmm", "baddbmm"]  # convolutions are left to torch


def in_float32(product: Any, *matrices: Tensor, **scales: float) -> Tensor:
    widened = [matrix.float() if matrix.dtype == torch.bfloat16 else matrix for matrix in matrices]
    # The form with `out` is not replaced, so this does not call itself.
    return product.out(*widened, **scales, out=widened[0].new_empty(0)).to(matrices[0].dtype)


def replace_products() -> torch.library.Library:
    """They stay replaced for as long as the result is referred to."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for name in PRODUCTS:
            library.impl(name, partial(in_float32, getattr(torch.ops.aten, name)), "CPU")
    return library


def main(words: list[str]) -> int:
    if not words or words[0].startswith("-"):
        raise SystemExit(__doc__)
    name, *flags = words
    script = importlib.import_module(f"cleanrl.{name}")
    _library = replace_products()  # held until the run ends
    return script.main([*flags, "--bf16", "--no-compile"])  # compiled code calls the forms with `out`


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
