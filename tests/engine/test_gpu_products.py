"""Triton's kernels around the frozen products, against torch's steps. Run these on a GPU: `pytest -m gpu`."""

import pytest
import torch

from studio.engine.forward.fused import fp8
from studio.engine.forward.kernels import Ops, ops_for
from studio.engine.forward.kernels.products import Scaled, Update, fp8_scale
from studio.engine.forward.network import Network
from tests.engine import plain

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.fixture
def triton():
    ops = ops_for(GPU)
    assert ops.name == "Triton"
    torch.manual_seed(0)
    return ops


@pytest.fixture
def in_fp8(triton):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This card has no FP8.")
    return type(triton)(fp8=True)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=GPU).to(dtype)


def error(found, expected):
    return plain.distance({0: found}, {0: expected})


def mlp_errors(ops, reference, rank, tokens, dtype=torch.bfloat16):
    layers = fp8._layers(rank, dtype).to(GPU)
    x, grad = normal(2, tokens, 256, dtype=dtype)
    return list(map(error, *(fp8._results(one, layers, x, grad) for one in (ops, reference))))


@pytest.mark.parametrize(
    ("rank", "tokens", "dtype"),
    [(16, 1100, torch.bfloat16), (4, 1, torch.bfloat16), (24, 70, torch.float16)],
    ids=str,
)
def test_the_middle_of_an_mlp(triton, rank, tokens, dtype):
    assert triton.adapted_glu(normal(2560, 2 * rank), normal(rank, 1280), 2.0, gelu=False)
    assert max(mlp_errors(triton, Ops(), rank, tokens, dtype)) < 0.012


def test_the_middle_of_an_mlp_with_a_consumer_cards_shared_memory(triton, monkeypatch):
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda _: 99 * 1024)
    assert max(mlp_errors(triton, Ops(), rank=32, tokens=1100)) < 0.012


@pytest.mark.parametrize("rank", [0, 4, 48, 80])
@pytest.mark.parametrize("tokens", [1, 19])
def test_a_few_tokens_in_one_launch(triton, tokens, rank):
    x, weight, a, b = normal(tokens, 600), normal(70, 600), normal(rank, 600), normal(70, rank) / 4
    bias, residual = 20 * normal(70), 20 * normal(tokens, 70)
    expected = x.double() @ (weight.double() + b.double() @ a.double()).T + bias + residual
    assert error(triton.linear_of_few(x, weight, a, b, bias, residual), expected) < 0.006


@pytest.mark.parametrize("rank", [4, 80])
def test_all_that_is_added_to_a_product(triton, rank):
    y, scales, low_rank = normal(45, 200), torch.rand(45, device=GPU), normal(45, rank) / 4
    bias, residual = normal(200), normal(45, 200)
    for factor in (normal(rank, 200), normal(200, rank).T):
        expected = y * scales[:, None] + low_rank.float() @ factor.float() + bias + residual
        found = triton.finish_(Scaled(y.clone(), scales), Update(low_rank, factor), bias, residual)
        assert error(found, expected) < 0.004


def test_rounding_to_fp8_is_exactly_torchs(in_fp8):
    x = normal(50, 1200) * torch.logspace(-12, 3, 50, device=GPU)[:, None].bfloat16()
    x[3] = 0
    for found, expected in zip(in_fp8.quantize(x), Ops().quantize(x), strict=True):
        assert torch.equal(found.float(), expected.float())
    weight = normal(208, 144)
    scale = fp8_scale(weight.abs().max())
    for matrix in (weight, weight.T):
        found = in_fp8.quantize_matrix(matrix, scale)
        assert found.T.is_contiguous()
        assert torch.equal(found.float(), Ops().quantize_matrix(matrix, scale).float())


def test_the_cards_fp8_product_is_what_the_cpu_emulates(in_fp8):
    x, matrix = normal(37, 4096), normal(4096, 208)
    scale = fp8_scale(matrix.abs().max())
    found = in_fp8.fp8_product(in_fp8.quantize(x), matrix, scale)
    expected = Ops().fp8_product(Ops().quantize(x.cpu().float()), matrix.cpu().float(), scale.cpu())
    assert error(found.values, expected.values) < 0.01


def test_an_mlp_in_fp8_is_as_near_to_16_bits_as_torchs(in_fp8):
    assert fp8.objection(in_fp8, torch.bfloat16, GPU) is None
    found, expected = (mlp_errors(ops, Ops(), 16, 300) for ops in (in_fp8, Ops(fp8=True)))
    assert found == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-e", "qwen3-moe"])
def test_a_network_in_fp8_is_as_near_to_16_bits_as_torchs(in_fp8, name):
    model = plain.frozen_in(plain.adapted(name).cuda(), torch.bfloat16)
    network = Network(model, torch.bfloat16)
    batch = network.collate([(row,) for row in plain.sequences((23, 5, 170, 30))])
    expected = plain.gradients(model, network.logprobs(batch).mean())
    distances = []
    for ops in (in_fp8, Ops()):
        network._use(ops)
        network.use_fp8()
        distances.append(plain.distance(plain.gradients(model, network.logprobs(batch).mean()), expected))
    assert 0.01 < distances[0] < 1.5 * distances[1] < 0.9
