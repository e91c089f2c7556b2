"""The CUDA paths against the plain ones. Run these on a machine with a GPU: `pytest -m gpu`."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from studio import devices
from studio.engine import hardware
from studio.engine.forward import kernels
from studio.engine.forward.kernels import Ops, ops_for
from studio.engine.forward.kernels.projections import Projections
from studio.engine.forward.network import Network
from studio.engine.model import low_bit
from studio.engine.train.micro_batches import GradientAccumulator
from studio.engine.train.optimizer import Optimizer
from studio.errors import StudioError
from studio.events import Log, Monitor
from tests import tiny
from tests.engine import plain
from tests.training.runs import column, poison, stopping_at, train, weights

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda:0", "training.precision": "auto", "training.learning_rate": 2e-3}


def test_the_gpu_is_listed_as_torch_sees_it():
    listed, seen = devices.list_devices()[1], torch.cuda.get_device_properties(0)
    assert listed.usable
    assert listed.label == f"GPU:0 ({seen.name}, {listed.total_bytes >> 20} MB VRAM)"
    assert listed.total_bytes == pytest.approx(seen.total_memory, rel=0.05)
    assert 0 < listed.free_bytes <= listed.total_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton_kernels_equal_torch(dtype):
    def outputs(ops):
        torch.manual_seed(0)
        x, grad, plus = torch.randn(3, 37, 2304, device="cuda").to(dtype)
        gate_up = torch.randn(37, 4608, device="cuda").to(dtype)
        weight, logits = x[0].clone(), 5 * torch.randn(37, 20_003, device="cuda").to(dtype)
        heads, (cos, sin) = (
            x[:, :240].reshape(37, 3, 80).clone(),
            torch.randn(2, 37, 40, device="cuda").to(dtype),
        )
        found = [ops.rms_norm(x, weight, 1e-6), ops.rms_norm_backward_(grad.clone(), x, weight, 1e-6, plus)]
        found += [ops.swiglu(gate_up), ops.logprob_(logits, torch.arange(37, device="cuda") * 541)]
        ops.rotate_(heads[:, :2], cos, sin, -1.0)
        return [*found, heads, *ops.swiglu_backward_(grad, gate_up), logits]

    triton = ops_for(torch.device("cuda", 0))
    assert triton.name == "Triton"
    for found, expected in zip(outputs(triton), outputs(Ops()), strict=True):
        assert plain.distance({0: found}, {0: expected}) < (1e-5 if dtype == torch.float32 else 1e-2)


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
    assert "fp16" in summary and "example by example" in summary and "Triton" not in summary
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
