"""What the tests of the mathematics share: Hypothesis's settings, and tensors and networks of known numbers."""

import torch
from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
quickly = settings(seeded, max_examples=30)


def column(*values):
    return torch.tensor(values).unsqueeze(1)


def output_always(network, outputs):
    network[-1].weight.data.zero_()
    network[-1].bias.data.copy_(torch.as_tensor(outputs).flatten())
