"""A model whose weights show whether each step was averaged over just the right workers."""

import zlib

import torch

SIZES = 8, 20_000


def slope(rank, step):
    """The slopes of different sets of up to five workers have different means."""
    return 60.0 * 7**rank * (step % 5 + 1)


def ramp(size):
    return torch.arange(1, size + 1, dtype=torch.float64)


class Model(torch.nn.Module):
    """Under its optimizer, `steps` counts the steps, and each adds a ramp to the other weights."""

    def __init__(self):
        super().__init__()
        zeros = [torch.zeros(size, dtype=torch.float64) for size in (1, *SIZES)]
        self.steps, self.small, self.large = map(torch.nn.Parameter, zeros)

    def forward(self, rank):
        ramps = sum(weights @ ramp(len(weights)) for weights in (self.small, self.large))
        return -slope(rank, self.step()) * ramps - self.steps.sum()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def step(self):
        return round(self.steps.item())

    def weights(self):
        return torch.cat(list(self.state_dict().values()))

    def checksum(self):
        return zlib.crc32(self.weights().numpy())

    def check_step(self, before, ranks):
        """A mean may be rounded once for each worker, but no more."""
        step = round(before[0].item())
        mean = sum(slope(rank, step) for rank in ranks) / len(ranks)
        expected = before + torch.cat([ramp(1), *(mean * ramp(size) for size in SIZES)])
        right = torch.allclose(self.weights(), expected, rtol=1e-13, atol=0)
        assert right, f"step {step} of {ranks} gave {self.weights()}, and not {expected}"


# An optimizer's first step imports much of torch. Here that is done before nodes are forked.
Model().optimizer().step()
