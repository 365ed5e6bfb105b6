"""OneFile RL: each module here is a script that stands alone; `cleanrl.tools` is the `cleanrl` command."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

if not importlib.util.find_spec("onefile_runner"):  # in a clone that is not installed, it lies beside the scripts
    sys.path.append(__path__[0])


def _released_name(script: str, name: str) -> Any:
    if not name.startswith("_"):
        released = importlib.import_module("cleanrl._released_names")
        if name in released.__all__:
            return getattr(released, name)
    raise AttributeError(f"module {script!r} has no attribute {name!r}")


class _Package(ModuleType):
    """Python sets each imported script as an attribute of this package. That is when it gains the released names."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType) and value.__name__ == f"cleanrl.{name}" and "make_envs" in vars(value):
            vars(value).setdefault("__getattr__", functools.partial(_released_name, value.__name__))
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
