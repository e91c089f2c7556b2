"""Streamed blocks, activations in RAM and tiles change no loss and no gradient. On a CPU they run all the same."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from studio.engine.evaluate import measure
from studio.engine.forward import tiles
from studio.engine.forward.network import Network
from studio.engine.forward.offloading import OffloadedInputs
from studio.engine.model import parked, streaming
from studio.engine.model.layers import blocks
from studio.engine.model.parked import Parked
from studio.engine.model.recomputing import in_checkpointed_block
from studio.planning import offloading
from tests.engine import plain
from tests.training import peaks

DEPTH = 5
ROWS = plain.sequences((23, 5, 40), shared=6)
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def deep(family="llama", kind="lora", **overrides):
    return plain.tuned(family, kind, num_hidden_layers=DEPTH, **overrides)


def step(network, rows=ROWS):
    torch.manual_seed(1)
    loss = -network.logprobs(network.collate([(row,) for row in rows])).mean()
    return {"loss": loss.detach(), **plain.gradients(network.model, loss)}


def economical(model, *, fused=True):
    streaming.stream(model, len(blocks(model)))
    network = Network(model, torch.float32, fused=fused)
    network.set_checkpointing(True)
    network.offloads_activations = True
    return network


def blocks_at_hand(model):
    """By the first of each block's matrices."""
    firsts = (next(one for one in block.parameters() if one.ndim > 1) for block in blocks(model))
    return [number for number, weight in enumerate(firsts) if weight.untyped_storage().nbytes()]


@pytest.fixture
def short_tiles(monkeypatch):
    monkeypatch.setattr(offloading, "TILE_TOKENS", 32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("family", "kind"), [("llama", "lora"), ("llama", "dora"), ("gpt2", "lora")])
def test_streaming_and_offloading_change_no_bit(family, kind, checkpointing, device):
    expected = step(Network(deep(family, kind).to(device), torch.float32))
    network = economical(deep(family, kind).to(device))
    network.set_checkpointing(checkpointing)
    assert (network.refusals, network.can_replay) == ([], False)
    for _ in range(2):
        assert plain.distance(step(network), expected) <= (0 if device == "cpu" else 1e-5)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("qwen3-moe", True),
        ("qwen3.5-moe", False),
        ("gemma4-e", True),
        ("gemma4-moe", True),
        ("gpt-oss", False),
    ],
)
def test_all_three_together_equal_a_plain_step(name, fused, short_tiles):
    model = plain.adapted(name)
    loss = plain.loss(model, ROWS)
    expected = {"loss": loss.detach(), **plain.gradients(model, loss)}
    network = economical(model, fused=fused)
    assert (network.refusals, network.fused) == ([], fused)
    torch.testing.assert_close(step(network), expected, rtol=1e-3, atol=1e-5)


def test_two_blocks_are_at_hand_and_the_next_is_sent_for_early():
    model = deep()
    network = economical(model)
    seen = []

    def watch(_block, _args, output):
        seen.append(blocks_at_hand(model))
        if output.requires_grad:
            output.register_hook(lambda _: seen.append(blocks_at_hand(model)))

    for block in blocks(model):
        block.register_forward_hook(watch)
    step(network)
    forward = [[0, 1], [1, 2], [2, 3], [3, 4]]
    assert seen == [*forward, [3, 4], *reversed(forward), [0, 1]]
    with torch.no_grad():
        model(input_ids=torch.arange(3, 9)[None])
    assert seen[-1] == [0, 4]


def test_a_network_can_begin_to_stream_at_any_time():
    network = Network(deep(), torch.float32)
    expected = step(network)
    block_bytes = 4 * 64 * (64 + 32 + 32 + 64 + 3 * 128)
    for count in (3, 4):
        moving = block_bytes * (count - streaming.count(network.model))
        assert not network.stream_more(moving - 1)
        assert network.stream_more(moving)
        assert plain.distance(step(network), expected) == 0
        assert len(blocks_at_hand(network.model)) == DEPTH - count + offloading.BLOCKS_AT_ONCE


def test_a_block_that_has_no_room_to_arrive_keeps_none(monkeypatch):
    storages = [torch.ones(8).untyped_storage() for _ in range(2)]
    block = Parked(storages, torch.device("cpu"))
    block.release()
    monkeypatch.setitem(block.sizes, storages[1], 2**62)
    with pytest.raises(RuntimeError, match="memory"):
        block.fetch()
    assert [storage.nbytes() for storage in storages] == [0, 0]


def test_measuring_a_long_example_makes_room_for_it(monkeypatch):
    network = Network(deep().eval().requires_grad_(False), torch.float32)
    examples = [(row,) for row in ROWS]
    expected = measure._logprobs(network, examples)
    logprobs = network.logprobs

    def cramped(batch):
        if streaming.count(network.model) < 4:
            raise torch.OutOfMemoryError
        return logprobs(batch)

    monkeypatch.setattr(network, "logprobs", cramped)
    with pytest.raises(torch.OutOfMemoryError):
        measure._logprobs(network, examples)
    monkeypatch.setattr(parked, "spare_ram", lambda _: 2**30)
    assert measure._logprobs(network, examples) == expected


@pytest.mark.parametrize("faulty", ["blocks", "activations"])
def test_control_a_page_that_is_not_copied_back_shows(faulty, monkeypatch):
    network = economical(deep())
    expected = step(network)
    fetch = Parked.fetch

    def lossy(one):
        was_away = not one.is_filled
        fetch(one)
        if was_away and (len(one.sizes) == 1) == (faulty == "activations"):
            next(iter(one.sizes)).fill_(0)

    monkeypatch.setattr(Parked, "fetch", lossy)
    assert plain.distance(step(network), expected) > 0.01


def test_offloaded_inputs_leave_the_device_and_are_freed_afterwards(monkeypatch):
    network = economical(deep())
    made = []
    saving = OffloadedInputs.saving
    initialize = Parked.__init__

    def note(one, *args):
        initialize(one, *args)
        made.append(weakref.ref(one))

    def watch(offloaded, hidden):
        made.append(weakref.ref(hidden))
        return saving(offloaded, hidden)

    monkeypatch.setattr(Parked, "__init__", note)
    monkeypatch.setattr(OffloadedInputs, "saving", watch)
    gc.disable()
    try:
        loss = network.logprobs(network.collate([(row,) for row in ROWS])).sum()
        originals, copies = made[::2], made[1::2]
        assert [one() for one in originals] == [None] * DEPTH
        assert [one().is_filled for one in copies] == [False] * (DEPTH - 1) + [True]
        loss.backward()
        del loss
        assert [one() for one in copies] == [None] * DEPTH
    finally:
        gc.enable()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "packed"), [("lora", True), ("full", True), ("dora", False)])
def test_tiles_change_only_rounding(kind, packed, device, monkeypatch):
    network = Network(plain.tuned("llama", kind).to(device), torch.float32)
    network.packed = packed
    network.set_checkpointing(True)
    expected = step(network)
    monkeypatch.setattr(offloading, "TILE_TOKENS", 32)
    assert plain.distance(step(network), expected) < 1e-5
    with torch.no_grad():
        loss = -network.logprobs(network.collate([(row,) for row in ROWS])).mean()
    assert loss.item() == pytest.approx(expected["loss"].item(), rel=1e-5)

    sound = tiles._Rerun.gradients
    monkeypatch.setattr(tiles._Rerun, "gradients", lambda one, x, grad: sound(one, x, grad.roll(1, -2)))
    assert plain.distance(step(network), expected) > 0.01


def test_a_tile_goes_backward_with_the_dropout_that_it_had(short_tiles):
    x = torch.ones(100, 8, requires_grad=True)
    with in_checkpointed_block():
        y = tiles.tiled(torch.nn.Dropout(0.5), [x], [])
    y.sum().backward()
    assert x.grad.equal(y) and 0 < y.count_nonzero() < y.numel()


class Products(TorchDispatchMode):
    multiplications = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.__name__.startswith(("mm.", "addmm")):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("fused", [True, False])
def test_tiles_need_less_memory_and_no_more_products(fused, monkeypatch):
    network = Network(plain.tuned(intermediate_size=1024), torch.float32, fused=fused)
    network.set_checkpointing(True)
    rows = plain.sequences((128, 128))

    def cost():
        with peaks.Allocations() as allocations, Products() as products:
            step(network, rows)
        return allocations.peak, products.multiplications

    peak, flops = cost()
    monkeypatch.setattr(offloading, "TILE_TOKENS", 32)
    tiled_peak, tiled_flops = cost()
    assert tiled_peak < 0.5 * peak
    assert tiled_flops < 1.02 * flops
