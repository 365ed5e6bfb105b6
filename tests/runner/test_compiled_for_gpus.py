"""What `torch.compile` needs on a GPU, shown on a CPU. benchmark/measure/check_scripts.py tries the real thing."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from catalog import BY_NAME, checkpoint, needs_compiler
from onefile_runner.jit import fast_update
from onefile_runner.speed.compiling import Compiled, prepare_torch
from small_updates import Network, backward, outcomes_of

pytestmark = [needs_compiler, pytest.mark.usefixtures("seed_torch")]


def test_clipping_leaves_no_foreach_kernel_to_the_compiler():
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import decompositions

    operations = []

    def noting(graph, _inputs):
        operations.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def clipped(network, x):
        backward(network, x)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.01, foreach=True)

    prepare_torch()
    network = Network()
    backend = aot_autograd(fw_compiler=noting, decompositions=decompositions)
    torch.compile(clipped, backend=backend, fullgraph=True)(network, torch.randn(5, 3))
    assert "aten.mul.Tensor" in operations
    assert not [name for name in operations if "foreach" in name]
    assert_close(torch.nn.utils.get_total_norm([weight.grad for weight in network.parameters()]), torch.tensor(0.01))


def test_gradients_outlive_the_next_replay_of_a_cuda_graph():
    made = []

    def replay(network, x):
        for tensor in made:
            tensor.fill_(torch.nan)
        metrics = backward(network, x)
        made[:] = [*metrics.values(), *(weight.grad for weight in network.parameters())]
        return metrics

    def with_cuda_graphs(function):
        update = Compiled(function, SimpleNamespace(), torch.device("cpu"), is_stopping=lambda: False)
        update.has_cuda_graphs = True
        update.graph = replay
        return update

    assert outcomes_of(backward, substitute=with_cuda_graphs).mode == "torch.compile"


def test_a_population_stays_compiled_when_it_is_trained_further(monkeypatch):
    monkeypatch.setattr(fast_update, "MOST_INPUT_BYTES", -1)
    monkeypatch.setattr(torch, "compile", lambda update, **_options: update)
    script = BY_NAME["ppo_population"]  # its update copies all of `args`
    script.train("CartPole-v1", compile=True, total_timesteps=256)
    run = script.train("CartPole-v1", compile=True, total_timesteps=512, resume=True)
    assert [update["mode"] for update in checkpoint(run)["runner"]["speed"]["updates"]] == ["torch.compile"]
