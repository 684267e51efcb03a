"""A sampler that divides what is left of an epoch among the workers that there are now."""

import itertools
import random
from collections.abc import Iterator, Sized

import torch

from horovod.torch.basics import rank, size


class ElasticSampler(torch.utils.data.Sampler):
    """Like DistributedSampler, but it resumes in the middle of an epoch with any number of ranks.

    Put it in the TorchState, call `record_batch` after each batch, and `set_epoch` at the end of
    each epoch. Samples are repeated as needed to give every rank the same number.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Begins that epoch, with its own order."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has processed its next `batch_size` samples."""
        self.processed_num += self.num_replicas * batch_size

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch: int = state_dict["epoch"]
        self.processed_num: int = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divides the samples that have not been processed."""
        self.rank, self.num_replicas = rank(), size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_replicas * self.num_samples

    def __iter__(self) -> Iterator[int]:
        padded = itertools.cycle(self.remaining_indices)
        self.indices = list(itertools.islice(padded, self.rank, self.total_size, self.num_replicas))
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
