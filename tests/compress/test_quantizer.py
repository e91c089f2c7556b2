import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from studio.engine.model.fake_quantizer import FakeQuantizer

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
values = st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=40).map(torch.tensor)
bits, flags = st.integers(2, 8), st.booleans()


def test_a_new_quantizer_is_8_bit_symmetric_and_uncalibrated():
    quantizer = FakeQuantizer()
    quantizer.calibrate(torch.empty(0))
    assert quantizer(torch.empty(0, 3)).shape == (0, 3)
    assert (quantizer.qmin, quantizer.qmax, quantizer.scale, quantizer.zero_point) == (-127, 127, 1, 0)
    assert not quantizer.calibrated


def test_symmetric_by_hand():
    quantizer = FakeQuantizer(4)
    assert quantizer(torch.tensor([-3.5, 0.2, 0.3, 1.0])).tolist() == [-3.5, 0, 0.5, 1]
    assert (quantizer.qmin, quantizer.qmax, quantizer.scale, quantizer.calibrated) == (-7, 7, 0.5, True)
    assert quantizer(torch.tensor([9.0])).item() == 3.5  # the first pass set the grid
    assert len(quantizer(torch.linspace(-9, 9, 500)).unique()) == 15


def test_asymmetric_by_hand_and_widened_to_zero():
    quantizer = FakeQuantizer(2, symmetric=False)
    assert quantizer(torch.tensor([-1.0, 0.4, 0.6, 2.0])).tolist() == [-1, 0, 1, 2]
    assert (quantizer.qmin, quantizer.qmax, quantizer.scale, quantizer.zero_point) == (0, 3, 1, 1)
    quantizer.calibrate(torch.tensor([4.0, 6.0]))
    assert (quantizer.scale, quantizer.zero_point) == (2, 0)
    quantizer.calibrate(torch.tensor([-4.0, -6.0]))
    assert (quantizer.scale, quantizer.zero_point) == (2, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_zeros_get_the_smallest_scale(dtype):
    quantizer = FakeQuantizer()
    result = quantizer(torch.zeros(4, dtype=dtype))
    assert result.dtype == dtype and result.tolist() == [0] * 4
    assert quantizer.scale.item() == pytest.approx(1e-10, rel=1e-6, abs=0)


@quick
@given(values, values, bits, flags)
def test_outputs_lie_on_the_grid_and_zero_stays_zero(seen, x, bits, symmetric):
    quantizer = FakeQuantizer(bits, symmetric)
    quantizer.calibrate(seen)
    result = quantizer(x)
    steps = result / quantizer.scale
    assert torch.allclose(steps, steps.round(), atol=1e-3)
    assert result.min() >= (quantizer.qmin - quantizer.zero_point) * quantizer.scale
    assert result.max() <= (quantizer.qmax - quantizer.zero_point) * quantizer.scale
    assert torch.equal(quantizer(result), result)
    assert quantizer(torch.zeros(1)) == 0
    assert (quantizer(seen) - seen).abs().max() <= quantizer.scale * 0.501


@quick
@given(values, values, bits, flags, flags)
def test_gradients(seen, x, bits, symmetric, clamped):
    quantizer = FakeQuantizer(bits, symmetric, clamp_gradient=clamped)
    quantizer.calibrate(seen)
    upstream = torch.arange(1.0, len(x) + 1)
    quantizer(x.requires_grad_()).backward(upstream)
    low, high = ((q - quantizer.zero_point) * quantizer.scale for q in (quantizer.qmin, quantizer.qmax))
    assert torch.equal(x.grad, upstream * ((x >= low) & (x <= high)) if clamped else upstream)


@pytest.mark.parametrize("symmetric", [True, False])
def test_channels_agree_with_torch(symmetric):
    x = torch.randn(6, 5, 7, generator=torch.Generator().manual_seed(0))
    quantizer = FakeQuantizer(4, symmetric, granularity="channel")
    result = quantizer(x)
    expected = torch.fake_quantize_per_channel_affine(
        x, quantizer.scale, quantizer.zero_point.int(), 0, quantizer.qmin, quantizer.qmax
    )
    assert torch.allclose(result, expected) and len(quantizer.scale.unique()) == 6
    with pytest.raises(ValueError, match="6 channels, and given 2"):
        quantizer(x[:2])


@quick
@given(st.integers(1, 20), st.integers(1, 9), flags, st.sampled_from(["minmax", "percentile"]))
def test_each_group_is_quantized_alone(width, size, symmetric, calibration):
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(width))
    options = {"bits": 3, "symmetric": symmetric, "calibration": calibration, "percentile": 80}
    expected = [torch.cat([FakeQuantizer(**options)(part) for part in row.split(size)]) for row in x]
    assert torch.allclose(
        FakeQuantizer(**options, granularity="group", group_size=size)(x), torch.stack(expected)
    )


def test_percentile_agrees_with_numpy():
    x = torch.cat([torch.randn(999, generator=torch.Generator().manual_seed(0)), torch.tensor([1e4])])
    symmetric, asymmetric = (
        FakeQuantizer(8, flag, calibration="percentile", percentile=99) for flag in (True, False)
    )
    symmetric(x), asymmetric(x)
    assert symmetric.scale.item() == pytest.approx(np.percentile(x.abs().numpy(), 99) / 127, rel=1e-5)
    assert asymmetric.scale.item() == pytest.approx(np.ptp(np.percentile(x.numpy(), [1, 99])) / 255, rel=1e-5)


def test_moving_average():
    quantizer = FakeQuantizer(4, calibration="moving_average", momentum=0.75)
    quantizer.calibrate(torch.tensor([7.0]))
    quantizer.calibrate(torch.tensor([35.0]))
    assert quantizer.scale == 2


def test_without_calibration_the_scale_is_one():
    quantizer = FakeQuantizer(4, auto_calibrate=False)
    assert quantizer(torch.tensor([0.4, 2.6, 99])).tolist() == [0, 3, 7] and not quantizer.calibrated


def test_calibration_survives_a_state_dict():
    first, second = FakeQuantizer(granularity="channel"), FakeQuantizer(granularity="channel")
    x = torch.arange(12.0).view(3, 4)
    first.calibrate(x)
    second.load_state_dict(first.state_dict())
    assert second.calibrated and torch.equal(second(2 * x), first(2 * x))


@pytest.mark.parametrize("options", [{"bits": 1}, {"bits": 9}, {"granularity": "row"}, {"percentile": 0.99}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FakeQuantizer(**options)
