"""AdamW whose two moments are held in 8 bits (Dettmers et al. 2022), by bitsandbytes' kernel.

A moment is a code for each number, and a scale for each 256. The weights and their update stay in fp32.
"""

import math
from collections.abc import Sequence

import torch
from bitsandbytes import functional
from torch import Tensor

from studio.errors import StudioError

_BLOCK = 256
_BETAS = (0.9, 0.999)  # torch's defaults, which the other parameters get
_EPS = 1e-8


class Adam8bit:
    def __init__(self, parameters: Sequence[Tensor], weight_decay: float) -> None:
        self._weight_decay = weight_decay
        device = parameters[0].device
        if device.type not in ("cpu", "cuda"):
            cause = f"The 8-bit optimizer does not run on {device.type}."
            raise StudioError(cause, "Set optimizer to adamw.", field="training.optimizer")
        # The first moment has a sign, and the second has none.
        self._levels = [functional.create_dynamic_map(signed=signed).to(device) for signed in (True, False)]
        self.state = {parameter: _zero_state(parameter) for parameter in parameters}

    def step(self, learning_rate: float) -> None:
        for parameter, state in self.state.items():
            if parameter.grad is None:
                continue
            state["step"] += 1
            functional.optimizer_update_8bit_blockwise(
                "adam",
                parameter.grad.contiguous(),
                parameter,
                state["exp_avg_codes"],
                state["exp_avg_sq_codes"],
                *_BETAS,
                beta3=0.0,
                alpha=0.0,
                eps=_EPS,
                step=int(state["step"]),
                lr=learning_rate,
                qmap1=self._levels[0],
                qmap2=self._levels[1],
                absmax1=state["exp_avg_scales"],
                absmax2=state["exp_avg_sq_scales"],
                weight_decay=self._weight_decay,
            )


def _zero_state(parameter: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.zeros((), dtype=torch.int64, device="cpu")}
    for moment in ("exp_avg", "exp_avg_sq"):
        state[f"{moment}_codes"] = torch.zeros_like(parameter, dtype=torch.uint8)
        state[f"{moment}_scales"] = parameter.new_zeros(math.ceil(parameter.numel() / _BLOCK))
    return state
