"""The model and the data that the trainer and the evaluator share."""

import torch


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))


def make_points(count, generator=None):
    """Points in the plane, labelled by whether they lie outside a circle."""
    points = torch.randn(count, 2, generator=generator)
    return points, (points.norm(dim=1) > 1.2).long()
