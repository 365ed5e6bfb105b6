"""Reads a TOML file that a user wrote."""

import json
import tomllib
from pathlib import Path
from typing import Any

from cleanrl.tools.errors import BadInput


def read_toml(path: Path, flag: str) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        return tomllib.loads(raw.decode(json.detect_encoding(raw)))  # editors on Windows add a BOM, or write UTF-16
    except (OSError, ValueError) as error:
        raise BadInput(f"{flag}: cannot read {path} ({error}); check its path and contents") from None
