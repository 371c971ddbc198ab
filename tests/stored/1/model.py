"""The model that the stored detector was fitted for: ten fixed waves as class templates."""

import torch


def build():
    linear = torch.nn.Linear(256, 10, bias=False)
    waves = torch.arange(1, 11)[:, None] * torch.arange(256) * 0.137
    linear.weight.data = waves.double().sin().float()
    return torch.nn.Sequential(torch.nn.Flatten(), linear)
