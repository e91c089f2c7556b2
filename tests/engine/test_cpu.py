"""The faster products and attention of some processors."""

import pytest
import torch
import torch.nn.functional as F

from studio.engine import compat, hardware
from studio.engine.forward import attention, batches
from studio.engine.forward.kernels import Ops, banded, ops
from studio.engine.forward.network import Network
from tests.engine import plain


def by_example(q, k, v, queries, keys, scale):
    found = []
    for one in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        mask = torch.ones(len(one[0]), len(one[1])).tril(len(one[1]) - len(one[0])).bool()
        heads_first = (tensor.transpose(0, 1) for tensor in one)
        found.append(F.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True))
    return torch.cat(found, 1).transpose(0, 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys"),
    [([1], [1]), ([70, 1, 64, 300], [70, 1, 64, 300]), ([90, 5, 40], [90, 85, 50])],
    ids=str,
)
def test_attention_in_bands(queries, keys, dtype, tolerance):
    torch.manual_seed(0)
    q, grad = torch.randn(2, sum(queries), 6, 16).to(dtype)
    k, v = torch.randn(2, sum(keys), 2, 16).to(dtype)

    def results(attend, dtype):
        leaves = [one.detach().to(dtype).requires_grad_() for one in (q, k, v)]
        y = attend(*leaves, queries, keys, 0.3)
        return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(dtype))]

    for found, expected in zip(
        results(banded.attend, dtype), results(by_example, torch.float64), strict=True
    ):
        assert (found - expected).norm() <= tolerance * (expected.norm() + 1)


def test_scores_too_large_for_16_bits_keep_their_differences():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 50, 2, 16).bfloat16()
    q[..., 0] = k[..., 0] = 64
    with hardware.autocast(hardware.CPU, torch.bfloat16):
        found = banded.attend(q, k, v, [50], [50], None)
    assert (
        plain.distance({0: found}, {0: by_example(q.double(), k.double(), v.double(), [50], [50], None)})
        < 0.01
    )


def test_onednn_rounds_no_product_and_changes_no_gradient(monkeypatch):
    model = plain.tuned(hidden_size=256)
    network = Network(model, torch.float32)
    rows = plain.sequences(shared=20)
    expected = plain.gradients(model, plain.loss(model, rows))
    calls = []
    attend = banded.attend
    monkeypatch.setattr(banded, "attend", lambda *args: calls.append(1) or attend(*args))
    with network.fast_products():
        is_used = hardware.has_onednn_products(hardware.CPU)
        found = plain.gradients(model, -network.logprobs(network.collate([(row,) for row in rows])).mean())
    assert plain.distance(found, expected) < 1e-5
    assert bool(calls) == is_used
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_processor_that_would_round_keeps_its_own_products(monkeypatch):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(compat, "cpu_has_amx", lambda: False)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.bfloat16().float().mm(b))
    assert not hardware._onednn_is_faster.__wrapped__()


def test_logits_are_taken_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(ops, "_CACHED_LOGITS", 100)
    logits, targets = torch.randn(7, 40, requires_grad=True), torch.arange(7)
    expected = -F.cross_entropy(logits, targets, reduction="none")
    overwritten = logits.detach().clone()
    torch.testing.assert_close(Ops().logprob_(overwritten, targets, 1.0, None), expected)
    torch.testing.assert_close(overwritten, torch.autograd.grad(expected.sum(), logits)[0])


@pytest.mark.parametrize(("shared", "in_bands"), [(0, True), (20, True), (200, False)])
def test_bf16_attends_in_bands_unless_most_keys_are_shared(shared, in_bands, monkeypatch):
    monkeypatch.setattr(compat, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(banded, "attend", lambda q, *_: q)
    batch = batches.collate([(row,) for row in plain.sequences(shared=shared)], hardware.CPU, packed=True)
    q, k, v = torch.randn(3, batch.ids.numel(), 2, 8).bfloat16()
    assert (attention.attend(q, k, v, batch.packing, None) is q) == in_bands
