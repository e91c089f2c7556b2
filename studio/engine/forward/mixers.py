"""Linear-attention, state-space and convolutional layers on a packed row, where no state crosses between examples.

Each is some linear layers that read the block's input, `mix`, and the module's `out_proj`. The fused blocks run the
linear layers in their own way; `forward` stands in for the module's, and calls them as they are.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from studio.engine.forward.kernels.normalized import normalized
from studio.engine.forward.kernels.ops import Norm, Ops
from studio.engine.forward.rows import Row
from studio.engine.model.recomputing import recomputed

_L2_EPS = 1e-6


class Mixer:
    input_names: tuple[str, ...] = ("in_proj",)

    def __init__(self, module: nn.Module, ops: Ops) -> None:
        self.module: Any = module  # Each family has a class of its own for it, with the same attributes.
        self._ops = ops

    @property
    def inputs(self) -> list[nn.Module]:
        return [self.module.get_submodule(name) for name in self.input_names]

    def __call__(self, row: Row, *projected: Tensor) -> Tensor:
        """From the outputs of `inputs`, each [tokens, its width], to the input of `out_proj`."""
        return row.packed(self._mix(row, *map(row.whole, projected)))

    def forward(self, row: Row, /, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        mixed = self(row, *(layer(hidden_states)[0] for layer in self.inputs))
        return self.module.out_proj(mixed[None])

    def _mix(self, row: Row, *projected: Tensor) -> Tensor:
        raise NotImplementedError

    def _convolve(self, layer: nn.Conv1d, x: Tensor, row: Row, *, silu: bool) -> Tensor:
        return row.convolve(self._ops, x, layer.weight[:, 0], layer.bias, silu=silu)


class ShortConvolution(Mixer):
    """LFM2's: y = c * conv(b * x)."""

    def _mix(self, row: Row, *projected: Tensor) -> Tensor:
        b, c, x = projected[0].chunk(3, 1)
        return c * self._convolve(self.module.conv, b * x, row, silu=False)


class GatedDeltaNet(Mixer):
    """Qwen3.5's: y = norm(scan(q / |q| / sqrt(key width), k / |k|, v)) * silu(z), with q, k and v convolved."""

    input_names: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def _mix(self, row: Row, *projected: Tensor) -> Tensor:
        qkv, z, b, a = projected
        module = self.module
        qkv = self._convolve(module.conv1d, qkv, row, silu=True)
        q, k, v = qkv.split([module.key_dim, module.key_dim, module.value_dim], 1)
        g = -module.A_log.float().exp() * F.softplus(a.float() + module.dt_bias)
        y = row.scan(
            self._ops,
            self._with_length(q, module.head_k_dim**-0.5),
            self._with_length(k, 1.0),
            v.unflatten(1, (-1, module.head_v_dim)),
            g,
            b.float().sigmoid(),
        )
        norm = module.norm
        return self._ops.gated_norm(y, z.view(y.shape), norm.weight, norm.variance_epsilon).flatten(1)

    def _with_length(self, x: Tensor, length: float) -> Tensor:
        """Scales each head to this length. An RMS norm gives it the square root of its width."""
        width = self.module.head_k_dim
        weight = torch.full((width,), length * width**-0.5, device=x.device)
        return normalized(self._ops, x.unflatten(1, (-1, width)), Norm(weight, _L2_EPS / width))


class InterleavedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, which has the same projections in two layers, head by head."""

    input_names = ("in_proj_qkvz", "in_proj_ba")

    def _mix(self, row: Row, *projected: Tensor) -> Tensor:
        parts = self.module.fix_query_key_value_ordering(*(one[None] for one in projected))
        q, k, v, z, b, a = (part[0].flatten(1) for part in parts)
        return super()._mix(row, torch.cat([q, k, v], 1), z.contiguous(), b, a)


class Mamba2(Mixer):
    """Granite 4's and Nemotron's: y = norm(scan(C, B, x dt) + D x, z), with x, B and C convolved."""

    def _mix(self, row: Row, *projected: Tensor) -> Tensor:
        module = self.module
        z, xbc, dt = projected[0].split([module.intermediate_size, module.conv_dim, module.num_heads], 1)
        state_width = module.n_groups * module.ssm_state_size
        xbc = self._convolve(module.conv1d, xbc, row, silu=True)
        x, b, c = xbc.split([module.intermediate_size, state_width, state_width], 1)
        x = x.unflatten(1, (module.num_heads, -1))
        dt = F.softplus(dt.float() + module.dt_bias).clamp(*module.time_step_limit)
        y = row.scan(
            self._ops,
            c.unflatten(1, (module.n_groups, -1)),
            b.unflatten(1, (module.n_groups, -1)),
            (x * dt[..., None]).to(x.dtype),
            -module.A_log.float().exp() * dt,
            None,
        )
        return recomputed(module.norm, (y + module.D[:, None] * x).flatten(1), z).to(z.dtype)


# By how the name of the module's class ends. The first that fits counts, and the trial then checks it.
_MIXERS = {
    "NextGatedDeltaNet": InterleavedDeltaNet,
    "GatedDeltaNet": GatedDeltaNet,
    "ShortConv": ShortConvolution,
    "Mamba2Mixer": Mamba2,
    "BambaMixer": Mamba2,
    "HybridMambaLayer": Mamba2,
}


def mixers_in(model: nn.Module, ops: Ops) -> list[Mixer]:
    found = []
    for module in model.modules():
        kinds = (kind for ending, kind in _MIXERS.items() if type(module).__name__.endswith(ending))
        kind = next(kinds, None)
        if kind:
            found.append(kind(module, ops))
    return found
