"""Tells the files of installed packages from the user's own."""

import functools
import importlib.metadata
import sys
from pathlib import Path


@functools.cache
def is_installed(file: str) -> bool:
    """Whether an installer put this file there: in site-packages, or anywhere else with `pip install --target`."""
    path = Path(file)
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    return any(path in recorded_files(folder) for folder in map(Path, sys.path) if folder in path.parents)


@functools.cache
def recorded_files(folder: Path) -> set[Path]:
    """An .egg-info does not count: it lists the sources of the project that it lies in, which are the user's own."""
    packages = map(importlib.metadata.Distribution.at, folder.glob("*.dist-info"))
    return {folder / file for package in packages for file in package.files or []}
