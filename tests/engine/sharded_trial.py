"""One of two processes that try the paths of a sharded model: `python -m tests.engine.sharded_trial FOLDER RANK`."""

import os
import sys
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from studio.engine.forward import attention
from studio.engine.forward.network import Network
from tests.engine import plain

SOUND = attention.attend


def wrong_in_the_second_process(*args):
    return SOUND(*args) * (1 + dist.get_rank())


def raises_forward(*_):
    raise TypeError("changed")


def raises_backward(*args):
    out = SOUND(*args)
    out.register_hook(raises_forward)
    return out


def check(kind, attend, objection):
    """After the trial, whatever happened in it, a step gives the gradients of a model that was never sharded."""
    reference = plain.tuned(kind=kind)
    model = plain.tuned(kind=kind)
    mesh = init_device_mesh("cpu", (2,))
    for block in model.get_decoder().layers:
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    with mock.patch.object(attention, "attend", attend):
        network = Network(model, torch.float32, fused=False)
    assert [objection in refusal for refusal in network.refusals] == ([True] if objection else []), (
        network.refusals
    )
    assert all(parameter.grad is None for parameter in model.parameters())
    rows = plain.sequences()
    found = plain.gradients(model, -network.logprobs(network.collate([(row,) for row in rows])).mean())
    found = {name: grad.full_tensor() if ".layers." in name else grad for name, grad in found.items()}
    assert plain.distance(found, plain.gradients(reference, reference(**plain.padded(rows)).loss)) < 1e-4


def main(folder, rank):
    os.chdir(folder)  # On Windows, a FileStore's path must be in the code page.
    dist.init_process_group(
        "gloo", store=dist.FileStore("store", 2), rank=int(rank), world_size=2, timeout=timedelta(minutes=2)
    )
    for kind in ("lora", "full"):
        check(kind, SOUND, None)
        check(kind, wrong_in_the_second_process, "hidden states differ")
        check(kind, raises_forward, "TypeError (changed)")
        check(kind, raises_backward, "TypeError (changed)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
