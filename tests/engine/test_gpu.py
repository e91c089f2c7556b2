"""The CUDA paths against the plain ones. Run these on a machine with a GPU: `pytest -m gpu`."""

import copy
import dataclasses
import math

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from studio import devices
from studio.engine import hardware
from studio.engine.forward import attention, batches, kernels
from studio.engine.forward.fused.projections import Projections
from studio.engine.forward.kernels import Ops, ops_for
from studio.engine.forward.network import Network
from studio.engine.model import four_bit, low_bit
from studio.engine.train.micro_batches import GradientAccumulator
from studio.engine.train.optimizer import Optimizer
from studio.errors import StudioError
from studio.events import Log, Monitor
from tests import tiny, today
from tests.engine import plain
from tests.engine.kernels import STEPS, Steps
from tests.training.runs import column, poison, stopping_at, train, weights

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda:0", "training.precision": "auto", "training.learning_rate": 2e-3}


def like_a_real_one(name, kind="lora"):
    """With states as wide as Triton's scan takes. Every expert is active, so that rounding reroutes no token."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes |= {"mamba_d_state": 128, "mamba_d_head": 64, "mamba_n_heads": 2}
    sizes |= {"ssm_state_size": 128, "mamba_head_dim": 64, "num_experts_per_tok": 8, "top_k_experts": 8}
    own = today.FAMILIES[name].text
    return plain.adapted(name, kind, **{key: size for key, size in sizes.items() if own.get(key)}).cuda()


def test_the_gpu_is_listed_as_torch_sees_it():
    listed, seen = devices.list_devices()[1], torch.cuda.get_device_properties(0)
    assert listed.usable
    assert listed.label == f"GPU:0 ({seen.name}, {listed.total_bytes >> 20} MB VRAM)"
    assert listed.total_bytes == pytest.approx(seen.total_memory, rel=0.05)
    assert 0 < listed.free_bytes <= listed.total_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("step", STEPS)
def test_triton_kernels_equal_torch(step, dtype):
    triton = ops_for(torch.device("cuda", 0))
    assert triton.name == "Triton"
    results = [getattr(Steps(ops, "cuda", dtype), step)() for ops in (triton, Ops())]
    errors = [plain.distance({0: found}, {0: expected}) for found, expected in zip(*results, strict=True)]
    assert max(errors) < (1e-5 if dtype == torch.float32 else 1e-2), errors


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "nf4"), (torch.float16, "fp4")], ids=str)
def test_triton_expands_4_bits_exactly_as_bitsandbytes_does(dtype, kind, nested):
    weight = torch.randn(333, 192, device="cuda", dtype=dtype)
    codes, state = bnb.functional.quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
    expected = bnb.functional.dequantize_4bit(codes, state)
    assert torch.equal(four_bit.expand(codes, state, torch.empty_like(weight)), expected)
    if kind == "nf4":
        assert four_bit.fastest(weight.device, dtype, kind, 64, nested) is not four_bit._by_bitsandbytes


def test_a_4_bit_kernel_that_is_compiled_wrongly_gives_way_to_bitsandbytes(monkeypatch):
    from studio.engine.model import triton_4bit

    expand = triton_4bit.expand
    monkeypatch.setattr(triton_4bit, "expand", lambda levels, *rest: expand(levels.flip(0), *rest))
    chosen = four_bit.fastest.__wrapped__(torch.device("cuda", 0), torch.bfloat16, "nf4", 64, True)
    assert chosen is four_bit._by_bitsandbytes


def test_a_remembered_kernel_is_not_used_for_another_alignment_or_dtype():
    triton = ops_for(torch.device("cuda", 0))
    for dtype in (torch.bfloat16, torch.float32):
        numbers = torch.randn(9 * 256 + 1, device="cuda", dtype=dtype)
        for start in (0, 0, 1, 1):
            gate_up = numbers[start : start + 9 * 256].view(9, 256)
            torch.testing.assert_close(
                triton.glu(gate_up, False), Ops().glu(gate_up, False), rtol=0.02, atol=0.02
            )


def test_a_scan_that_is_compiled_wrongly_gives_way_to_torch(monkeypatch):
    from studio.engine.forward.kernels import triton_scan

    follow = triton_scan._follow

    def forgetful(kernel, tensors, sequences, *rest):
        """No state passes from one chunk to the next, which the trial's few tokens would not show."""
        apart = copy.copy(sequences)
        apart.first_chunks = torch.arange(len(sequences.chunk_bounds), device="cuda")
        follow(kernel, tensors, apart, *rest)

    monkeypatch.setattr(triton_scan, "_follow", forgetful)
    triton_scan._check.cache_clear()
    network = Network(plain.frozen_in(like_a_real_one("qwen3.5"), torch.bfloat16), torch.bfloat16)
    [refusal] = network.refusals
    assert refusal.startswith(
        "Triton's kernels are not used: trying them raised ArithmeticError (the scan's y"
    )
    assert "fused layers in torch" in network.describe()


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (torch.bfloat16, 64, {}),
        (torch.bfloat16, 256, {"window": 40}),
        (torch.bfloat16, 64, {"sinks": True}),
        (torch.bfloat16, 64, {"sinks": True, "window": 40}),
        (torch.bfloat16, 64, {"sinks": True, "flash": False}),
        (torch.float16, 64, {"sinks": True, "window": 40, "flash": False}),
        (torch.bfloat16, 512, {}),
        (torch.float16, 512, {}),
        (torch.float32, 64, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("shared", [0, 170])
def test_attention_over_a_whole_row_equals_the_cpus(shared, dtype, size, options, monkeypatch):
    rows = [(row,) for row in plain.sequences((150, 30, 301, 3), shared)]
    tokens = batches.collate(rows, torch.device("cuda"), packed=True).ids.numel()
    torch.manual_seed(0)
    values = [torch.randn(tokens, heads, size).to(dtype) for heads in (4, 2, 2, 4)]
    sinks = 3 + torch.randn(4)

    def results(device, dtype):
        packing = batches.collate(rows, torch.device("cuda"), packed=True).packing
        tensors = {name: one.to(device) for name, one in vars(packing).items() if torch.is_tensor(one)}
        *leaves, grad = (one.to(device, dtype).requires_grad_() for one in values)
        own_sinks = [sinks.to(device).requires_grad_()] if "sinks" in options else []
        packing = dataclasses.replace(packing, **tensors)
        y = attention.attend(*leaves, packing, size**-0.5, options.get("window"), None, *own_sinks)
        return [y.detach(), *torch.autograd.grad(y, [*leaves, *own_sinks], grad)]

    expected = results("cpu", torch.float32)
    if options.get("flash", True):
        monkeypatch.delattr(attention, "_attend_one")
    else:
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # which holds no scores
        found = results("cuda", dtype)
    errors = [plain.distance({0: a}, {0: b}) for a, b in zip(found, expected, strict=True)]
    assert max(errors) < (1e-4 if dtype == torch.float32 else 0.02), errors


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("name", plain.TODAY)
def test_todays_families_in_bf16(name, kind):
    reference, model = like_a_real_one(name, kind), like_a_real_one(name, kind)
    network = Network(plain.frozen_in(model, torch.bfloat16), torch.bfloat16)
    assert network.refusals == []
    assert network.packed
    assert network.fused == (kind == "lora" and name in plain.FUSED_TODAY)
    rows = plain.sequences((23, 5, 170, 30), shared=70)
    expected_loss = plain.loss(reference, rows, "cuda")
    expected = plain.gradients(reference, expected_loss)
    with network.autocast():
        own_error = plain.distance(plain.gradients(model, plain.loss(model, rows, "cuda")), expected)
    for checkpointing in (False, True):
        network.set_checkpointing(checkpointing)
        loss = -network.logprobs(network.collate([(row,) for row in rows])).mean()
        assert loss.item() == pytest.approx(expected_loss.item(), rel=0.006)
        assert plain.distance(plain.gradients(model, loss), expected) < 2 * own_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_packed_step_equals_padded_step(family, dtype):
    reference, model = plain.tuned(family).cuda(), plain.tuned(family).cuda()
    network = Network(plain.frozen_in(model, dtype), dtype)
    assert network.refusals == []
    assert network.packed
    assert ("flash" in network.describe()) == (dtype != torch.float32 and family != "gemma2")
    for shared in (0, 150):
        rows = plain.sequences((23, 5, 170, 30), shared)
        expected_loss = reference(**plain.padded(rows, "cuda")).loss
        loss = -network.logprobs(network.collate([(row,) for row in rows])).mean()
        rounding = {torch.float32: 1e-4, torch.bfloat16: 0.06, torch.float16: 0.01}[dtype]
        assert loss.item() == pytest.approx(expected_loss.item(), rel=rounding / 10)
        assert (
            plain.distance(plain.gradients(model, loss), plain.gradients(reference, expected_loss)) < rounding
        )


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.bfloat16, 16), (torch.float16, 16), (torch.bfloat16, 8), (torch.bfloat16, 4), (torch.float32, 4)],
)
def test_the_trial_of_a_deep_model_tells_rounding_from_a_fault(dtype, bits, tmp_path, monkeypatch):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 32, "sliding_window": 4096}
    folder = tiny.save(tmp_path / "deep", "mistral", initializer_range=0.06, **shape)
    options = {"quantization_config": low_bit.loading_config(bits, dtype)} if bits < 16 else {}
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={"": "cuda:0"}, **options)
    low_bit.prepare(base, dtype, dtype)
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
    random_state = torch.cuda.get_rng_state()
    network = Network(model, dtype)
    assert network.refusals == []
    assert "fused layers in Triton" in network.describe()
    assert torch.cuda.get_rng_state().equal(random_state)

    sound = Projections.parameter_grads
    monkeypatch.setattr(Projections, "parameter_grads", lambda *args: [1.21 * grad for grad in sound(*args)])
    [refusal] = Network(model, dtype).refusals
    assert refusal.startswith("The fused layers are not used: their gradients differ")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tuning.base_bits": 4},
        {"tuning.base_bits": 8, "training.gradient_checkpointing": True},
        {"objective.kind": "dpo"},
        {"objective.kind": "orpo", "tuning.kind": "full"},
        {"tuning.kind": "dora", "tuning.base_bits": 4},
        {"training.replay": 2},
    ],
    ids=str,
)
def test_a_run_follows_the_cpu_and_never_waits_inside_a_step(changes, run_config, tmp_path, monkeypatch):
    expected = train(
        run_config, tmp_path / "cpu", ON_GPU | changes | {"device": "cpu", "training.precision": "fp32"}
    )

    def strictly(method):
        def call(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    monkeypatch.setattr(GradientAccumulator, "gradients", strictly(GradientAccumulator.gradients))
    monkeypatch.setattr(Optimizer, "step", strictly(Optimizer.step))
    run = train(run_config, tmp_path / "gpu", ON_GPU | changes)
    assert column(run) == pytest.approx(column(expected), rel=0.03)
    if changes.get("objective.kind") == "dpo":
        assert column(run)[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("changes", [{}, {"tuning.kind": "full"}, {"tuning.base_bits": 4}], ids=str)
def test_an_old_card_without_triton_trains_the_same(changes, run_config, tmp_path, monkeypatch):
    expected, events = train(run_config, tmp_path / "modern", ON_GPU | changes), []
    monkeypatch.setattr(hardware, "is_modern_gpu", lambda _: False)
    monkeypatch.setenv("WHETSTONE_TRITON", "0")
    kernels.ops_for.cache_clear()
    run = train(run_config, tmp_path / "old", ON_GPU | changes, Monitor(events.append))
    kernels.ops_for.cache_clear()
    [summary] = [
        event.text for event in events if isinstance(event, Log) and event.text.startswith("Training")
    ]
    assert "fp16" in summary and "memory-efficient" in summary and "Triton" not in summary
    assert column(run) == pytest.approx(column(expected), rel=0.02)


def test_the_kernel_skips_a_step_that_is_not_finite(run_config, tmp_path, monkeypatch):
    monkeypatch.setattr(GradientAccumulator, "try_largest", lambda *_: None)
    run = train(run_config, tmp_path / "run", ON_GPU | poison(monkeypatch, {9}))
    torch.testing.assert_close(weights(run / "final"), weights(run / "checkpoints/step-8"), rtol=0, atol=0)


def test_running_out_of_memory_gives_the_same_run_and_memory_returns(run_config, tmp_path):
    model = tiny.save(tmp_path / "wide", intermediate_size=16_384, num_hidden_layers=8)
    changes = ON_GPU | {"model": str(model), "training.batch_size": 19, "training.micro_batch_tokens": 8192}
    changes |= {"training.gradient_checkpointing": False, "training.precision": "fp32"}
    roomy, events = train(run_config, tmp_path / "roomy", changes), []
    baseline, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    train(run_config, tmp_path / "stopped", changes, stopping_at(1))
    try:
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 350e6) / total)
        run = train(run_config, tmp_path / "cramped", changes, Monitor(events.append))
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 20e6) / total)
        with pytest.raises(StudioError, match="memory"):
            train(run_config, tmp_path / "failed", changes)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert any(isinstance(event, Log) and "Memory ran out" in event.text for event in events)
    assert column(run) == pytest.approx(column(roomy), rel=1e-3)
    assert torch.cuda.memory_allocated() == baseline


def test_a_streamed_run_in_fp8_follows_a_resident_one(run_config, tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This card has no FP8.")
    changes = ON_GPU | {"training.precision": "fp8", "tuning.base_bits": 4, "evaluation.samples": 1}
    resident = train(run_config, tmp_path / "resident", changes)
    from_ram = {"training.streamed_blocks": 2, "training.offload_activations": True}
    streamed = train(run_config, tmp_path / "streamed", changes | from_ram)
    assert column(streamed) == pytest.approx(column(resident), rel=0.01)
