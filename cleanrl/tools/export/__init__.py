"""`cleanrl export RUN`: the deterministic policy as an ONNX file, from observations to actions."""

from cleanrl.tools.export.command import add_arguments, run

__all__ = ["add_arguments", "run"]
