"""Inputs for the tests of exact arithmetic."""

import torch


def spread(*shape):
    """Over several powers of ten, as activations are."""
    generator = torch.manual_seed(sum(shape))
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()
