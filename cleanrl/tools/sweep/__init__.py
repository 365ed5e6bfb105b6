"""`cleanrl sweep`: one run for each command, environment and seed, here or on a cluster."""

from cleanrl.tools.sweep.flags import add_arguments
from cleanrl.tools.sweep.main import run

__all__ = ["add_arguments", "run"]
