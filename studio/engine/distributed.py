"""The processes that train one model together. Alone, every method is trivial."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_BUCKET = 2**24  # numbers in one all-reduce


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The full tensor, on its device. Every process has to ask for a sharded one."""
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).detach()


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """Sets a tensor, or this process's shard of it, from the full one."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Only the leader writes files and reports."""
        return self.rank == 0

    def device_name(self, configured: str) -> str:
        if self.size == 1 or configured == "cpu" or not torch.cuda.is_available():
            return configured
        number = int(os.environ.get("LOCAL_RANK", self.rank))
        listed = configured.split(",")
        return listed[number] if len(listed) > max(1, number) else f"cuda:{number}"

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others wait, and then find in the cache what the leader has downloaded or computed."""
        if not self.is_leader:
            self.broadcast(None)
        yield
        if self.is_leader:
            self.broadcast(None)

    def any(self, *flags: bool) -> list[bool]:
        if self.size == 1:
            return list(flags)
        return self.all_reduce(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather_on_leader(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The full tensors in the leader's host memory. The others lend their shards, and keep nothing."""
        gathered = {}
        for name, tensor in tensors.items():
            full = whole(tensor)
            if self.is_leader:
                gathered[name] = full.cpu().contiguous()
        return gathered

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Once a step, however many micro-batches each process ran."""
        if self.size == 1:
            return
        bucket: list[Tensor] = []
        for parameter in parameters:
            if parameter.grad is None:  # This process had no example, or none that reached the parameter.
                parameter.grad = torch.zeros_like(parameter)
            if is_sharded(parameter):
                local(parameter.grad).mul_(self.size)  # FSDP has averaged it.
            else:
                bucket.append(parameter.grad)
            if bucket and (parameter is parameters[-1] or sum(map(torch.numel, bucket)) >= _BUCKET):
                flat = self.all_reduce(torch.cat([grad.flatten() for grad in bucket]))
                for grad, part in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
                    grad.copy_(part.view_as(grad))
                bucket = []

    def shard(self, model: torch.nn.Module, blocks: torch.nn.ModuleList, device: torch.device) -> None:
        """Moves a model from the CPU to the device, with each block spread over the processes by FSDP2."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (self.size,))
        for block in blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
        for tensor in [*model.parameters(), *model.buffers()]:
            if not is_sharded(tensor):
                tensor.data = tensor.data.to(device)


def is_distributed() -> bool:
    """Whether this process is one of several that torchrun, or Whetstone itself, has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@contextmanager
def process_group() -> Iterator[ProcessGroup]:
    if not is_distributed():
        yield ProcessGroup()
        return
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    # The others wait while the leader downloads, prepares data or saves.
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=timedelta(hours=6))
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
