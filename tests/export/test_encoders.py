"""The encoders, against the gguf package's decoders and real llama-quantize."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from studio.engine.gguf.grids import LEVELS
from studio.engine.gguf.rounding import HessianFactor, encode, round_trip
from tests.export.support import export, llama, save_model, tensors

KINDS = pytest.mark.parametrize("kind", LEVELS, ids=lambda kind: kind.name)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def decoded(weight, kind, hessian=None):
    return torch.from_numpy(gguf.dequantize(encode(weight, kind, hessian), kind))


def weights(rows=24, columns=512):
    torch.manual_seed(0)
    return torch.randn(rows, columns) * torch.rand(rows, columns) * 0.05


def inputs(count, columns=512):
    """Uneven in size and correlated, as a model's are."""
    shape = torch.Generator().manual_seed(1)
    sizes, mixing = torch.rand(columns, generator=shape), torch.randn(32, columns, generator=shape)
    return torch.randn(count, columns) * sizes + torch.randn(count, 32) @ mixing * 0.2


@KINDS
@DEVICES
def test_the_error_is_that_of_rounding_to_the_types_levels(kind, device):
    weight, levels = weights(), LEVELS[kind]
    step = 2 * weight.view(-1, levels.group).abs().amax(1) / (levels.high - levels.low)
    error = (decoded(weight.to(device), kind) - weight).square().mean()
    assert error < 1.1 * step.square().mean() / 12  # the variance of a uniform error


@KINDS
@DEVICES
def test_fitting_halves_the_output_error_on_fresh_inputs(kind, device):
    weight, seen, fresh = weights(), inputs(4096).to(device), inputs(512)
    plain, fitted = (
        (fresh @ (decoded(weight.to(device), kind, hessian) - weight).T).square().mean()
        for hessian in (None, HessianFactor.of(seen.T @ seen, len(seen)))
    )
    assert fitted < 0.5 * plain


@KINDS
def test_fitting_to_a_handful_of_tokens_does_little_harm(kind):
    weight, seen, unlike = weights(), inputs(12), torch.randn(512, 512)
    plain, fitted = (
        (unlike @ (decoded(weight, kind, hessian) - weight).T).square().mean()
        for hessian in (None, HessianFactor.of(seen.T @ seen, len(seen)))
    )
    assert fitted < 1.25 * plain


@KINDS
@pytest.mark.parametrize("fitted", [False, True])
def test_degenerate_rows_survive(kind, fitted):
    spike = torch.zeros(256).index_fill(0, torch.tensor([7]), 900)
    ramp = torch.linspace(1, 2, 256)
    weight = torch.stack([0 * ramp, 0 * ramp + 0.25, 0 * ramp - 3, ramp, -ramp, spike, 1e-30 * ramp])
    found = decoded(weight, kind, HessianFactor.of(torch.eye(256), 256) if fitted else None)
    assert ((found - weight).abs().amax(1) <= 0.08 * weight.abs().amax(1) + 1e-20).all()


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.Q6_K])
def test_fitting_keeps_pruned_weights_at_zero(kind):
    weight, seen = weights() * (torch.rand(24, 512) < 0.5), inputs(4096)
    assert not decoded(weight, kind, HessianFactor.of(seen.T @ seen, len(seen)))[weight == 0].any()


def test_inputs_that_say_nothing_give_no_hessian():
    assert HessianFactor.of(torch.zeros(32, 32), 10) is None
    assert HessianFactor.of(torch.full((32, 32), torch.inf), 10) is None


@DEVICES
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_training_rounds_exactly_as_the_file_does(kind, device):
    halves = (
        torch.arange(-254, 258.0)
        .clamp(max=254)
        .view(16, 32)
        .index_fill(1, torch.tensor([0]), 254)
        .view(1, -1)
    )
    weight = torch.cat([weights(200), halves, torch.zeros(1, 512)])
    rounded = round_trip(weight.to(device), kind).cpu()
    assert rounded.equal(decoded(weight, Type[kind]))
    assert rounded.equal(decoded(rounded, Type[kind]))


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        (
            "llama",
            {
                "hidden_size": 64,
                "intermediate_size": 256,
                "num_hidden_layers": 9,
                "tie_word_embeddings": True,
            },
        ),
        ("qwen2", {"hidden_size": 256, "intermediate_size": 96}),
        ("phi3", {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 3}),
        ("gpt2", {"hidden_size": 256, "n_inner": 256}),
    ],
)
def test_types_and_sizes_are_llama_quantizes_and_so_is_the_rounding(family, shape, tmp_path):
    save_model(tmp_path / "model", family, **shape)
    quants = ["Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"]
    f16, *written = export(tmp_path / "model", tmp_path / "out", quants=["F16", *quants], check=False).models
    exact = {name: gguf.dequantize(one.data, one.tensor_type) for name, one in tensors(f16.path).items()}

    def error(found):
        return sum(
            np.square(gguf.dequantize(t.data, t.tensor_type) - exact[name]).sum() for name, t in found.items()
        )

    for model in written:
        llama("quantize", f16.path, tmp_path / f"{model.kind}.gguf", model.kind, 1)
        ours, theirs = tensors(model.path), tensors(tmp_path / f"{model.kind}.gguf")
        assert {n: t.tensor_type for n, t in ours.items()} == {n: t.tensor_type for n, t in theirs.items()}
        assert error(ours) < 1.003 * error(theirs)
        assert np.mean([(ours[name].data == one.data).mean() for name, one in theirs.items()]) > 0.97
