"""Where a run can make its frozen products in FP8. All else in such a run is as in bf16."""

from studio.config import RunConfig
from studio.devices import Device
from studio.errors import StudioError
from studio.planning.memory import is_fused
from studio.planning.sizes import ModelSizes

FIRST_WITH_FP8 = (8, 9)  # Ada's compute capability
_NARROWEST_THAT_GAINS = 2560
_TIME_SAVED = 0.3  # measured with Llama 8B's shape on an H200


def has_fp8(device: Device) -> bool:
    return bool(device.capability and device.capability >= FIRST_WITH_FP8)


def speedup(sizes: ModelSizes) -> float:
    """Against bf16. Routed experts and the head stay in 16 bits, and a narrow model waits for the processor."""
    if sizes.width < _NARROWEST_THAT_GAINS:
        return 1.0
    return 1 / (1 - _TIME_SAVED * min(1.0, sizes.quantizable_parameters / sizes.active_parameters))


def require_usable(config: RunConfig, sizes: ModelSizes, device: Device) -> None:
    """A run that asks for FP8 gets it or is refused."""
    if config.training.precision != "fp8":
        return
    if not has_fp8(device):
        cause = "FP8 needs an NVIDIA card of compute capability 8.9 or more, such as an RTX 40 or an H100."
    elif not sizes.family.fusable:
        cause = "FP8 needs the fused layers, which this family of models does not have."
    elif not is_fused(sizes, config) or config.training.sharding is True:
        cause = "FP8 needs LoRA on fused layers, with no dropout, pruning, quantization-aware training or sharding."
    else:
        return
    raise StudioError(cause, "Set precision to auto.", field="training.precision")
