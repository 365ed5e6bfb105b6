"""What this machine has: its devices, its threads and its compiler."""

import importlib.util
import os
import shutil
import sys
from typing import Any

import torch

from .errors import require


def present_devices() -> list[str]:
    present = ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *[f"cuda:{index}" for index in range(torch.cuda.device_count())]]
    return present


def prepare_device(args: Any) -> None:
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    if args.device == "auto":  # the script chooses
        return
    present = present_devices()
    require(args.device in present, f"--device {args.device} is not on this machine; choose auto, {', '.join(present)}")
    require(args.cuda or args.device == "cpu", f"--no-cuda contradicts --device {args.device}; pass --device cpu")
    if args.device.startswith("cuda:"):
        torch.cuda.set_device(args.device)


def limit_numpy_threads(count: int) -> None:
    if importlib.util.find_spec("threadpoolctl"):  # a clone also runs on just the packages that a docstring names
        importlib.import_module("threadpoolctl").threadpool_limits(count, "blas")


def compiler_name() -> str:
    return os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))


def has_compiler() -> bool:
    return bool(shutil.which(compiler_name()))
