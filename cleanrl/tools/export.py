"""`cleanrl export RUN --output policy.onnx`: the deterministic policy, from raw observations to actions."""

import argparse
import os
from pathlib import Path
from typing import Any

from cleanrl.tools.agents import add_run_arguments, load_run
from cleanrl.tools.errors import BadInput, require_extra
from cleanrl.tools.output_file import output_file

CHECKED_STEPS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the .onnx file to write")
    parser.add_argument(
        "--after-wrappers",
        action="store_true",
        help="take observations as the script's make_envs gives them, not as the environment does",
    )


def run(options: argparse.Namespace) -> int:
    require_extra("export", "onnx", "onnxruntime", "onnxscript")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime would otherwise report its use
    with output_file(options.output, "--output", [".onnx"]) as partial:
        loaded = load_run(options.run, best=options.best, trust=options.trust)
        from cleanrl.tools.export_onnx import check, convert
        from cleanrl.tools.export_play import play
        from cleanrl.tools.export_policy import make_policy

        seen, raw = play(loaded, CHECKED_STEPS)
        policy, inputs = make_policy(loaded.agent, seen, seen if options.after_wrappers else raw)
        model = convert(policy, inputs)
        agreement = check(model, inputs, loaded.agent, seen)
        try:
            partial.write_bytes(model)
        except OSError as error:
            raise BadInput(f"--output {options.output} cannot be written ({error.strerror}); make room") from None

    print(f"Wrote {options.output} from {loaded.weights}")
    for name, array in inputs.items():
        print(f"  input   {name}: {describe(array.dtype, array.shape[1:])}")
    print(f"  output  action: {describe(seen.action_space.dtype, seen.action_space.shape or ())}")
    print(f"Checked with onnxruntime against the agent on {len(seen.actions)} observations from play: {agreement}.")
    return 0


def describe(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{dtype} [{', '.join(['batch', *map(str, shape)])}]"
