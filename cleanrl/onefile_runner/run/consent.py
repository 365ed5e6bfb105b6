"""Asks for --trust before flags that were read from a file, which may be a stranger's, run code of their choosing."""

import contextlib
import inspect
import re
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import gymnasium as gym

from ..base.importing import is_dotted_name, search_path
from ..base.installed import is_installed
from ..envs.finding import find_creator, is_env_class
from ..envs.wrappers import find_wrapper, parse_wrapper
from ..errors import BadInput, require
from ..storage.saved_code import SAVED_CODE

INSTALLED = {Path(sysconfig.get_path(kind)).resolve() for kind in ["stdlib", "platstdlib", "purelib", "platlib"]}
PLAIN_WRAPPERS = ["gymnasium.wrappers", "onefile_runner.adapters", "onefile_runner.bounds"]
OUR_TASKS = ["onefile_runner.tensor_pendulum:TensorPendulum"]
OURS = Path(__file__).resolve().parents[1]


def require_consent(flags: dict[str, Any], folder: Path, source: str) -> None:
    """`flags` are those that came from a file in `folder`, and that the user has not typed as well."""
    reason = reason_to_ask(flags, folder)
    require(not reason, f"{source}: {reason}; if you made it or have checked that, add --trust")


def reason_to_ask(flags: dict[str, Any], folder: Path) -> str | None:
    """Nothing is imported until it is known that no module lies in `folder`."""
    env_id = str(flags.get("env_id", ""))
    calls = {}
    for text in texts_in(flags.get("wrappers")):
        with contextlib.suppress(BadInput):  # what cannot be read or found is not run; the run will say what is wrong
            calls[text] = parse_wrapper(text)
    # An environment or a wrapper may import what its arguments name, as `gym.make` does.
    arguments = [flags.get("env_kwargs"), [[call.arguments, call.options] for call in calls.values()]]
    modules = [text.rpartition(":")[0] for text in [env_id, *texts_in(arguments)]]
    for module in filter(is_dotted_name, [*modules, *[call.module for call in calls.values()]]):
        for path in files_run_by(module, folder):
            if came_with(path, folder.resolve()):
                return f"it names the module {module!r}, which would run {str(path)!r} from the same folder"
    for find, text in [(find_creator, env_id), *[(find_wrapper, text) for text in calls]]:
        with contextlib.suppress(BadInput):
            if (target := find(text)) and not may_be_called(target):
                return f"it would call {text!r}, which is no Gymnasium class, with arguments of its choosing"
    return None


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a JSON value, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for part in value.items() if isinstance(value, dict) else value:
            yield from texts_in(part)


def files_run_by(module: str, folder: Path) -> Iterator[Path]:
    """The files that importing `module` would run, those of its parent packages included.

    The code that is saved in `folder` stands in for modules that are not found elsewhere.
    """
    places = [*search_path(), str(folder.absolute() / SAVED_CODE)]
    for name in module.split("."):
        spec = PathFinder.find_spec(name, places)
        if spec is None:
            return
        if spec.origin:
            yield Path(spec.origin)
            places = [str(Path(spec.origin).parent)]
        else:  # a namespace package, whose own list of places would look for its parents among the imported modules
            places = [str(Path(place, name)) for place in places]
        if spec.submodule_search_locations is None:
            return


def came_with(path: Path, folder: Path) -> bool:
    """A config in the working directory, or above it, is the user's own, as are the modules there."""
    is_users_own = Path.cwd().resolve().is_relative_to(folder) and not (folder / "args.json").exists()
    places = [path.resolve(), path.parent.resolve()]  # a link in the folder counts too
    return (
        not is_users_own and not is_pythons_or_ours(places[0]) and any(place.is_relative_to(folder) for place in places)
    )


def is_pythons_or_ours(path: Path) -> bool:
    return any(path.is_relative_to(place) for place in [*INSTALLED, OURS])


def may_be_called(target: Any) -> bool:
    """A Gymnasium class, or the user's own code. Any other installed function might be `os.system`."""
    if f"{getattr(target, '__module__', '')}:{getattr(target, '__name__', '')}" in OUR_TASKS:
        return True
    if is_env_class(target):
        return not issubclass(target, gym.wrappers.RecordVideo)  # which writes where it is told to
    file = getattr(inspect.getmodule(target), "__file__", None)
    return file is not None and not is_pythons_or_ours(Path(file).resolve()) and not is_installed(file)


def reasons_to_distrust_flags(flags: dict[str, Any]) -> Iterator[str]:
    """The stricter rule of the tools that play a run: all that is not plainly Gymnasium's or ours needs --trust."""
    env_id = "" if flags.get("env_id") in OUR_TASKS else str(flags.get("env_id", ""))
    if ":" in env_id:
        yield f"its env_id would import the module {env_id.rpartition(':')[0]!r}"
    elif not re.fullmatch(r"[\w./-]*", env_id):
        yield f"its env_id {env_id!r} is not a plain id"
    # Environments open the files, addresses and modules that their arguments name, such as MuJoCo's xml_file.
    if text := first_unplain_text(flags.get("env_kwargs")):
        yield f"its env_kwargs hold {text!r}, which may name a file, an address or code"
    for text in texts_in(flags.get("wrappers")):
        if not is_harmless(text):
            yield f"its wrapper {text!r} would run code, or open files, of its choosing"


def is_harmless(wrapper: str) -> bool:
    with contextlib.suppress(BadInput):
        call = parse_wrapper(wrapper)
        if call.module in PLAIN_WRAPPERS:
            return may_be_called(find_wrapper(wrapper)) and not first_unplain_text([call.arguments, call.options])
    return False


def first_unplain_text(value: Any) -> str | None:
    return next((text for text in texts_in(value) if not re.fullmatch(r"[\w-]*", text)), None)
