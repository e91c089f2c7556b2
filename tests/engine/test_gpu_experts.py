"""The experts' CUDA paths, against transformers and PEFT in fp32. Run these on a GPU: `pytest -m gpu`."""

import copy

import pytest
import torch

from studio.engine.model import experts, low_bit, routing
from studio.events import Monitor
from tests import today
from tests.engine.mixtures import LAYOUTS, adapt, error, first_experts, grouped, load, plain, results, routed
from tests.training.runs import column, train

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.03}


def close(found, expected, dtype):
    """A lone token's routing weights have just two gradients, each a sum that can nearly cancel."""
    if len(expected["output"]) == 1 and dtype != torch.float32:
        found, expected = ({key: one[key] for key in one if key != "weights"} for one in (found, expected))
    return error(found, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("tuning", ["joined factors", "grouped factors", "full"])
def test_outputs_and_gradients_are_pefts(name, tuning, monkeypatch):
    if tuning == "grouped factors":
        monkeypatch.setattr(routing, "WIDEST_JOINED", 0)
    theirs = plain(name) if tuning == "full" else adapt(plain(name), rank=6)
    ours = first_experts(grouped(theirs)).cuda()
    for tokens in (1, 333):
        expected = results(first_experts(theirs), *routed(tokens))
        for dtype in TOLERANCES:
            assert close(results(ours, *routed(tokens, device="cuda"), dtype), expected, dtype)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_experts_compute_what_peft_does_on_their_values(name, bits, tmp_path):
    today.save(tmp_path, name)
    ours = load(tmp_path, "cuda:0", torch.bfloat16, bits=bits)
    whole = today.published_class(name).from_pretrained(
        tmp_path, dtype=torch.float32, experts_implementation="eager"
    )
    rounded = copy.deepcopy(whole)
    low_bit.expand_into(rounded, ours, torch.float32, Monitor())
    before, after = (first_experts(model).down_proj.detach() for model in (whole, rounded))
    assert 0 < (after - before).norm() / before.norm() < {4: 0.11, 8: 0.01}[bits]
    ours = adapt(ours)
    experts.install(ours)
    theirs = adapt(rounded)
    for tokens in (1, 333):
        found = results(first_experts(ours), *routed(tokens, device="cuda"), torch.bfloat16)
        assert close(found, results(first_experts(theirs), *routed(tokens)), torch.bfloat16)


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_host_never_waits_where_there_is_a_grouped_kernel(name, bits, tmp_path):
    arguments = routed(333, device="cuda")
    if not routing.has_grouped_kernel(arguments[0].bfloat16(), torch.Size([8, 64, 64])):
        pytest.skip("torch has no grouped kernel for this GPU")
    model = adapt(load(today.save(tmp_path, name), "cuda:0", torch.bfloat16, bits=bits))
    experts.install(model)
    expected = results(first_experts(model), *arguments, torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = results(first_experts(model), *arguments, torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert error(found, expected) == 0


def test_the_16_bit_experts_are_never_all_on_the_gpu(tmp_path):
    sizes = {"num_hidden_layers": 24, "num_experts": 32, "hidden_size": 256, "moe_intermediate_size": 512}
    today.save(tmp_path, "qwen3-moe", **sizes)
    whole = (tmp_path / "model.safetensors").stat().st_size
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = load(tmp_path, "cuda:0", torch.bfloat16, bits=4)
    assert model.device.type == "cuda"
    assert torch.cuda.memory_allocated() - before < 0.3 * whole
    assert torch.cuda.max_memory_allocated() - before < 0.5 * whole


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
@pytest.mark.parametrize(
    "tuning", [{}, {"tuning.base_bits": 4, "training.gradient_checkpointing": True}, {"tuning.kind": "full"}]
)
def test_a_run_follows_the_cpus(name, tuning, run_config, tmp_path):
    settings = {"model": str(today.save(tmp_path / "base", name)), "training.learning_rate": 1e-3, **tuning}
    expected = column(train(run_config, tmp_path / "cpu", settings))
    found = column(
        train(run_config, tmp_path / "gpu", settings | {"device": "cuda:0", "training.precision": "auto"})
    )
    assert found == pytest.approx(expected, rel=0.03)
    assert found[-1] < found[0]
