"""Grouped and packed experts, against transformers' own loop, PEFT and bitsandbytes."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from bitsandbytes import functional
from peft import PeftModel

from studio.engine import hardware
from studio.engine.forward.forwards import checkpointed
from studio.engine.forward.kernels import Ops
from studio.engine.model import experts, low_bit, packed, routing
from studio.engine.model.packed import PackedStack
from studio.events import Monitor
from tests import today
from tests.engine.mixtures import LAYOUTS, adapt, error, first_experts, grouped, load, plain, results, routed

MIXTURES = [name for name in today.FAMILIES if re.search("moe|next|oss|mixtral|flash", name)]
IDS = torch.arange(3, 43).view(2, 20)


@pytest.fixture(params=["loop", "grouped_mm"])
def kernel(request, monkeypatch):
    """On a CPU, grouped_mm checks its operands' strides as it does on a GPU."""
    monkeypatch.setattr(routing, "has_grouped_kernel", lambda *_: request.param == "grouped_mm")


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("tuning", ["joined factors", "grouped factors", "full"])
def test_outputs_and_gradients_are_pefts(name, tuning, kernel, monkeypatch):
    if tuning == "grouped factors":
        monkeypatch.setattr(routing, "WIDEST_JOINED", 0)
    theirs = plain(name) if tuning == "full" else adapt(plain(name), rank=6)
    ours = first_experts(grouped(theirs))
    expected = results(first_experts(theirs), *routed(33))
    assert len(expected) >= 5
    assert error(results(ours, *routed(33)), expected) < 1e-5
    assert 1e-4 < error(results(ours, *routed(33), torch.bfloat16), expected) < 0.03


def test_autocast_around_the_backward_pass_changes_nothing():
    module = first_experts(grouped(adapt(plain("qwen3-moe"))))
    states, chosen, weights = routed(33)
    states.requires_grad_()
    (expected,) = torch.autograd.grad(module(states, chosen, weights).square().sum(), states)
    loss = module(states, chosen, weights).square().sum()
    with hardware.autocast(hardware.CPU, torch.bfloat16):
        (found,) = torch.autograd.grad(loss, states)
    assert found.equal(expected)


@pytest.mark.parametrize("name", MIXTURES)
def test_every_family_runs_here_and_its_adapter_is_plain_peft(name, tmp_path, monkeypatch):
    today.save(tmp_path / "base", name)
    ours = adapt(load(tmp_path / "base"))
    experts.install(ours)
    ours.save_pretrained(tmp_path / "adapter")
    base = today.published_class(name).from_pretrained(tmp_path / "base", dtype=torch.float32)
    theirs = PeftModel.from_pretrained(base, tmp_path / "adapter")
    with torch.no_grad():
        expected = theirs(IDS).logits
        with theirs.disable_adapter():
            untuned = theirs(IDS).logits
        monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # PEFT's way to W + BA
        torch.testing.assert_close(ours(IDS).logits, expected, atol=1e-3, rtol=0)
        with ours.disable_adapter():
            torch.testing.assert_close(ours(IDS).logits, untuned, atol=1e-3, rtol=0)
    assert (expected - untuned).abs().max() > 0.1


def test_only_the_activations_input_is_kept_for_each_row():
    module = first_experts(grouped(adapt(plain("qwen3-moe"))))
    states, chosen, weights = routed(500)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tuple(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        module(states.requires_grad_(), chosen, weights)
    wide = [shape for shape in kept.values() if shape[:1] == (1000,) and shape[-1] in (64, 128)]
    assert wide == [(1000, 128)]


@pytest.mark.parametrize("ends_block", [False, True])
def test_a_checkpoint_does_not_repeat_the_last_product(ends_block, monkeypatch):
    module = first_experts(grouped(adapt(plain("qwen3-moe"))))
    expected = results(module, *routed(33))
    calls = []
    multiply = routing.Routing.multiply
    monkeypatch.setattr(
        routing.Routing,
        "multiply",
        lambda *args, backward: calls.append(backward) or multiply(*args, backward=backward),
    )
    module.forward = checkpointed(module.forward)
    with experts.fused(None, ends_block=ends_block):
        assert error(results(module, *routed(33)), expected) == 0
    assert sorted(calls) == [False] * 3 + [True] * 2


@pytest.mark.parametrize("gelu", [False, True])
def test_the_weighted_gates_gradients_are_autograds(gelu):
    gate_up, weights, grad = torch.randn(9, 16), torch.randn(9, 1), torch.randn(9, 8)
    leaves = [one.clone().requires_grad_() for one in (gate_up, weights)]
    gate, up = leaves[0].chunk(2, 1)
    y = (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up * leaves[1]
    expected = (y, *torch.autograd.grad(y, leaves, grad))
    torch.testing.assert_close(Ops().weighted_glu(gate_up, weights, gelu), y)
    torch.testing.assert_close(Ops().weighted_glu_backward_(grad, gate_up, weights, gelu), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 32, 128), (5, 7, 10)])
def test_packing_is_that_of_bitsandbytes_for_each_expert(shape, dtype, monkeypatch):
    monkeypatch.setattr(packed, "EXPERT_NUMBERS_AT_ONCE", 2 * shape[1] * shape[2])
    weights = torch.randn(shape).to(dtype)
    weights[1, 2] = 0
    four = PackedStack.of(weights, 4)
    eight = PackedStack.of(weights, 8)
    for number, weight in enumerate(weights):
        expected = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
        torch.testing.assert_close(four[number : number + 1][0], expected)
        steps = weight.float().abs().amax(1, keepdim=True) / 127
        slack = 0.501 if dtype == torch.float32 else 1.01
        assert ((eight[number : number + 1][0].float() - weight).abs() <= slack * steps).all()
    picked = torch.tensor([4, 0, 4])
    assert four[picked].equal(four[:][picked])
    assert eight[picked].equal(eight[:][picked])


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_experts_compute_what_peft_does_on_their_values(name, bits, kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "EXPERT_NUMBERS_AT_ONCE", 3 * 64 * 64)
    today.save(tmp_path, name)
    ours = load(tmp_path, bits=bits)
    whole = today.published_class(name).from_pretrained(
        tmp_path, dtype=torch.float32, experts_implementation="eager"
    )
    rounded = copy.deepcopy(whole)
    low_bit.expand_into(rounded, ours, torch.float32, Monitor())
    before, after = (first_experts(model).down_proj.detach() for model in (whole, rounded))
    assert {4: 0.07, 8: 0.003}[bits] < (after - before).norm() / before.norm() < {4: 0.11, 8: 0.01}[bits]
    ours = adapt(ours)
    experts.install(ours)
    theirs = adapt(rounded)
    for tokens in (1, 33):
        expected = results(first_experts(theirs), *routed(tokens))
        assert error(results(first_experts(ours), *routed(tokens)), expected) < 1e-5


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_take_four_and_a_quarter_bits_and_routers_stay_whole(name, tmp_path, monkeypatch):
    today.save(tmp_path, name)
    held = []
    pack = PackedStack.of

    def watched(weights, bits):
        assert all(one.expired() for one in held)  # Each is freed before the next is read.
        held.append(torch.multiprocessing.reductions.StorageWeakRef(weights.untyped_storage()))
        return pack(weights, bits)

    monkeypatch.setattr(PackedStack, "of", watched)
    model = load(tmp_path, dtype=torch.bfloat16, bits=4)
    stacks = [weight for key, weight in model.named_parameters() if weight.ndim == 3 and "experts" in key]
    buffers = [buffer for key, buffer in model.named_buffers() if ".experts." in key]
    stored = sum(tensor.untyped_storage().nbytes() for tensor in stacks + buffers)
    assert len(held) == len(stacks) > 0
    assert 8 * stored / sum(stack.numel() for stack in stacks) == pytest.approx(4.25, abs=0.001)
    routers = [weight for key, weight in model.named_parameters() if re.search(r"router\.|gate\.w", key)]
    assert routers
    assert all(weight.is_floating_point() for weight in routers)
    with torch.no_grad(), hardware.autocast(hardware.CPU, torch.bfloat16):
        assert model(IDS).logits.isfinite().all()
