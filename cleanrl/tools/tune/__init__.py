"""`cleanrl tune`: search a script's flags with Optuna, confirm the winner on fresh seeds, and write it as a config."""

from cleanrl.tools.tune.command import add_arguments, run

__all__ = ["add_arguments", "run"]
