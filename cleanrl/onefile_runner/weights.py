"""The agent's weights: where they start, whether they have diverged, and model.pt and best.pt."""

import math
from pathlib import Path

from torch import Tensor, nn

from .errors import BadInput
from .files import load_tensors, save_tensors


def load_initial_weights(agent: nn.Module, path: Path) -> None:
    path = path / "model.pt" if path.is_dir() else path
    weights = load_tensors(path, f"--init-from: {path} is missing or damaged; name a model.pt or a run folder")
    try:
        agent.load_state_dict(weights)
    except (RuntimeError, TypeError):
        raise BadInput(f"--init-from: {path} fits another agent; use weights of this script and task") from None


def finite_weights(agent: nn.Module) -> dict[str, Tensor]:
    """A copy of the agent's weights on the CPU. Weights that have diverged stop the run before they are saved."""
    weights = {name: weight.to("cpu", copy=True) for name, weight in agent.state_dict().items()}
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise FloatingPointError(f"the agent's {name} holds {weight[~weight.isfinite()][0]}")
    return weights


def stop_if_diverged(agent: nn.Module, values: dict[str, float]) -> None:
    """A loss that is not finite stops the run. Any other such figure is a diagnostic, unless the weights agree."""
    strange = [tag for tag, value in values.items() if not math.isfinite(value)]
    for tag in strange:
        if tag.endswith("loss"):
            raise FloatingPointError(f"{tag} is {values[tag]}")
    if strange:
        finite_weights(agent)


def save_weights(folder: Path, latest: dict[str, Tensor], best: dict[str, Tensor] | None) -> None:
    save_tensors(folder / "model.pt", latest)
    if best is None:
        (folder / "best.pt").unlink(missing_ok=True)  # from after the checkpoint that was resumed
    else:
        save_tensors(folder / "best.pt", best)
