"""Turns a policy into an ONNX model, and holds that model to the agent that it came from."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
import torch
from gymnasium.vector.utils import concatenate, create_empty_array

from cleanrl.tools.errors import BadInput
from cleanrl.tools.export_play import Steps
from cleanrl.tools.export_policy import Policy

TOLERANCE = 1e-4  # of the largest action; float32 sums in another order differ by about a hundredth of that


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Torch's exporter talks about its own internals, and on failure prints the whole graph."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def convert(policy: Policy, inputs: dict[str, np.ndarray]) -> bytes:
    """A model with the weights inside and a free batch size."""
    example = [torch.tensor(array[:2]) for array in inputs.values()]  # torch would take a batch of 1 for a constant
    try:
        with quietly():
            program: Any = torch.onnx.export(
                policy.eval(),
                (example,),
                input_names=list(inputs),
                output_names=["action"],
                dynamic_shapes=([{0: "batch"} for _ in example],),
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        mend = "keep it to tensor operations, with no NumPy and no `if` on a tensor's value"
        raise BadInput(f"torch cannot export the script's Agent.forward ({cause}); {mend}") from None
    for part in [program.model.graph, *program.model.graph.all_nodes()]:
        part.metadata_props.clear()  # notes for debugging, with the paths of this machine
    return program.model_proto.SerializeToString()


def check(model: bytes, inputs: dict[str, np.ndarray], agent: Any, seen: Steps) -> str:
    """Run the model on `inputs`, singly and as one batch. Returns how closely it repeats the agent's actions."""
    expected = np.array(seen.actions)
    rows = [{name: array[[row]] for name, array in inputs.items()} for row in range(len(expected))]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4  # its errors come as exceptions too
    try:
        session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
        answers = [session.run(None, inputs)[0], np.concatenate([session.run(None, row)[0] for row in rows])]
    except Exception as error:  # onnxruntime's errors have no common class
        raise BadInput(f"onnxruntime cannot run the export ({error}); simplify the script's Agent.forward") from None

    mend = "make the script's Agent.forward return what its `act` does, for any batch and with no randomness"
    if any(answer.shape != expected.shape for answer in answers):
        raise BadInput(f"the export gives actions of shape {answers[0].shape} and the agent {expected.shape}; {mend}")
    is_continuous = np.issubdtype(expected.dtype, np.floating)
    allowed = TOLERANCE * max(np.abs(expected).max(), 0.1) if is_continuous else 0
    differences = np.abs(np.array(answers, float) - expected).reshape(len(answers), len(expected), -1).max(-1)
    ties = set()
    for batching, row in np.argwhere(~(differences <= allowed)):  # written so that NaN fails
        action = answers[batching][row]
        if is_continuous or not is_a_tie(agent, seen, row, action):
            raise BadInput(f"the export plays {action} at step {row}, where the agent plays {expected[row]}; {mend}")
        ties.add(row)
    if is_continuous:
        return f"actions differ by at most {differences.max():.1e}"
    return f"the same actions, but for {len(ties)} ties within rounding" if ties else "the same actions"


def is_a_tie(agent: Any, seen: Steps, row: int, action: np.ndarray) -> bool:
    """Whether the agent would choose `action` too, were its weights off by no more than rounding errors add up to."""
    space = seen.observation_space
    empty_batch: Any = create_empty_array(space, 1)
    obs = concatenate(space, [seen.observations[row]], empty_batch)
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        nudged = copy.deepcopy(agent)
        for weight in nudged.parameters():
            weight.data *= 1 + 1e-5 * torch.randn(weight.shape, generator=generator)
        if np.array_equal(nudged.act(obs, None)[0][0], action):
            return True
    return False
