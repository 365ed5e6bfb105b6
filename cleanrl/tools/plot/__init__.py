"""`cleanrl plot`: learning curves, final scores and comparisons, from run folders and from other libraries' logs."""

from cleanrl.tools.plot.command import add_arguments, run

__all__ = ["add_arguments", "run"]
