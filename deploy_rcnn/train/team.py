"""The processes that `torchrun` starts. Alone, a process is a team of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the first process validates and writes."""
        return self.rank == 0

    def greatest(self, *values: float) -> list[float]:
        """Of each value, over the team. It goes by the CPU, so no GPU is waited for."""
        if self.size == 1:
            return list(values)
        distributed.all_reduce(shared := torch.tensor(values, dtype=torch.float64), distributed.ReduceOp.MAX)
        return shared.tolist()


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield Team(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    # The others wait while the first validates.
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2)
    )
    try:
        team = Team(device, distributed.get_rank(), distributed.get_world_size())
        team.greatest(0)  # nobody writes until all have seen that the run is new
        yield team
    finally:
        distributed.destroy_process_group()
