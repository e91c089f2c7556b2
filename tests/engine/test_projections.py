"""The frozen products and the adapters beside them."""

from functools import partial

import pytest
import torch
from peft import LoraConfig

from studio.engine.forward.fused import fp8
from studio.engine.forward.fused.parts import Builder
from studio.engine.forward.kernels import Ops
from studio.engine.forward.network import Network
from studio.errors import StudioError
from tests.engine import plain


def test_networks_on_one_base_share_its_weights_and_keep_their_own_adapters():
    model = plain.tuned().eval()
    model.add_adapter("other", LoraConfig(r=3, target_modules=["k_proj", "up_proj"], init_lora_weights=False))
    examples = [(row,) for row in plain.sequences()]
    ids = torch.as_tensor(examples[0][0].ids)[None].long()
    frozen = [one for name, one in model.named_parameters() if ".lora_" not in name]
    networks, expected, places = [], [], []

    def build():
        networks.append(Network(model, torch.float32))
        expected.append(model(ids).logits[0, :-1][examples[0][0].trained[1:]])
        places.append([one.data_ptr() for one in frozen])

    for name in ("default", "other"):
        model.set_adapter(name)
        build()
    with model.disable_adapter():
        build()
    assert places[0] == places[1] == places[2]
    assert not torch.allclose(expected[1], expected[2], atol=1e-3)
    for network, logits in zip(networks, expected, strict=True):
        assert network.fused
        with torch.no_grad():
            found = network.head(network.hidden(network.collate(examples[:1])))
        torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)


def to_e4m3(x, largest):
    """By the format's definition: 3 bits of mantissa, and no exponent under -6."""
    scale = 2 ** torch.log2(largest / 448).ceil()
    step = 2 ** (torch.log2((x / scale).abs()).floor().clamp(min=-6) - 3)
    return (x / scale / step).round() * step * scale


def in_fp8(x, matrix):
    return to_e4m3(x, x.abs().amax(1, keepdim=True)) @ to_e4m3(matrix, matrix.abs().max())


def test_fp8_rounds_both_factors_of_the_frozen_product_and_nothing_of_the_adapter():
    layer = fp8._layers(4, torch.float32)["gate"]
    weight, a, b = layer.weight, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    sizes = torch.logspace(-8, 2, 40)[:, None]
    x, grad = (torch.randn(40, 256) * sizes).requires_grad_(), torch.randn(40, 1280) * sizes
    build = Builder(Ops(fp8=True), torch.float32, torch.device("cpu"), 256, gelu=False)
    exit = build.exit(layer, None)
    build.copies.refresh()
    y = exit(None, x)
    x_grad, *others = torch.autograd.grad(y, [x, a, b], grad)
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
    close(y / sizes, (in_fp8(x, weight.T) + 2 * x @ a.T @ b.T) / sizes)
    close(x_grad / sizes, (in_fp8(grad, weight) + 2 * grad @ b @ a) / sizes)
    assert (
        plain.distance(dict(enumerate(others)), dict(enumerate(torch.autograd.grad(layer(x), [a, b], grad))))
        < 1e-5
    )


def test_a_row_of_zeros_stays_zeros_and_an_infinity_is_not_hidden():
    x = torch.tensor([[0.0] * 16, [torch.inf] + [1.0] * 15]).bfloat16()
    values, scales = Ops().quantize(x)
    zeros, overflowed = values.float() * scales[:, None]
    assert zeros.tolist() == [0] * 16
    assert not overflowed.isfinite().any()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda matrix: matrix.flip(0), "its products differ from those in 16 bits by"),
        (lambda matrix: matrix * 0.85, "its products differ from those in 16 bits by"),
        (lambda matrix: matrix.no_such_kernel, "trying it raised AttributeError"),
    ],
    ids=["order", "scale", "error"],
)
def test_faulty_products_in_fp8_are_refused(fault, reason, monkeypatch):
    sound = Ops.quantize_matrix
    monkeypatch.setattr(Ops, "quantize_matrix", lambda ops, matrix, scale: sound(ops, fault(matrix), scale))
    network = Network(plain.tuned(), torch.float32)
    with pytest.raises(StudioError, match=f"FP8 cannot be used: {reason}"):
        network.use_fp8()
    assert network.fused and not network.ops.fp8


def test_fp8_is_refused_with_the_reason_why_the_layers_are_not_fused(monkeypatch):
    monkeypatch.delattr(Ops, "glu")
    with pytest.raises(
        StudioError, match=r"it needs the fused layers\. The fused layers are not used: trying"
    ):
        Network(plain.tuned(), torch.float32).use_fp8()


def test_trying_fp8_leaves_the_random_state_alone():
    network = Network(plain.tuned(), torch.float32)
    state = torch.get_rng_state()
    network.use_fp8()
    assert torch.get_rng_state().equal(state)
