"""Finds the bundled scripts, and imports any script from its file."""

import os
import sys
import uuid
from pathlib import Path
from types import ModuleType

import cloudpickle

from cleanrl.tools.errors import BadInput

PUBLIC_NAMES = ["Args", "make_envs", "Agent", "evaluate"]


def bundled_scripts() -> list[Path]:
    return sorted(path for path in Path(__file__).parent.parent.glob("*.py") if not path.name.startswith(("_", ".")))


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read the script {path} ({error.strerror}); check its path") from None


def load_script(path: str | os.PathLike[str]) -> ModuleType:
    """Import a script that the user has named. As under `python FILE`, it can import the modules beside it."""
    path = Path(path)
    source = read_source(path)
    if str(path.resolve().parent) not in sys.path:
        sys.path.append(str(path.resolve().parent))
    return import_source(source, path)


def import_source(source: bytes, path: Path) -> ModuleType:
    """Run exactly `source` as a new module. Python's own loader would read and write a __pycache__ beside `path`."""
    script = ModuleType(f"onefile_script_{uuid.uuid4().hex}")
    script.__file__ = str(path.resolve())
    sys.modules[script.__name__] = script  # dataclasses and torch.compile look it up there
    try:
        exec(compile(source, script.__file__, "exec"), vars(script))
        if missing := [name for name in PUBLIC_NAMES if not hasattr(script, name)]:
            raise BadInput(f"{path} does not define {', '.join(missing)}; a script keeps {', '.join(PUBLIC_NAMES)}")
    except BaseException:
        del sys.modules[script.__name__]
        raise
    cloudpickle.register_pickle_by_value(script)  # the workers of --async-envs cannot import it by this name
    return script
