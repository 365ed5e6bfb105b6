"""How a tool reports a mistake that its user can mend."""

import importlib.util


class BadInput(Exception):
    """Printed as one line, with exit status 2. The message names the cause and the mend."""


def require_extra(extra: str, *modules: str) -> None:
    """Say which of the project's extras to install if one of `modules` is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise BadInput(f"{module} is not installed; in your clone of OneFile RL, run: pip install '.[{extra}]'")
