"""The steps of recurrent layers against their definitions, a token at a time."""

import pytest
import torch
import torch.nn.functional as F

from studio.engine.forward.kernels import Ops
from tests.engine import plain
from tests.engine.kernels import LENGTHS, Steps


class ByDefinition:
    def scan(self, q, k, v, g, beta, _sequences):
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        outputs = []
        for tokens in torch.arange(len(v)).split(LENGTHS):
            state = torch.zeros(v.shape[1], k.shape[2], v.shape[2])
            for t in tokens.tolist():
                state = state * g[t, :, None, None].exp()
                u = v[t]
                if beta is not None:
                    u = beta[t, :, None] * (u - torch.einsum("hk,hkv->hv", k[t], state))
                state = state + k[t, :, :, None] * u[:, None]
                outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
        return torch.stack(outputs)

    def convolve(self, x, weight, bias, _sequences, *, silu):
        padded = [F.pad(one.T, (weight.shape[1] - 1, 0)) for one in x.split(LENGTHS)]
        y = torch.cat([F.conv1d(one, weight[:, None], bias, groups=len(weight)).T for one in padded])
        return F.silu(y) if silu else y


@pytest.mark.parametrize(("step", "sizes"), [("delta_rule", (16, 8)), ("mamba", (16, 8)), ("convolve", ())])
def test_values_and_gradients(step, sizes):
    results = [getattr(Steps(ops, "cpu", torch.float32), step)(*sizes) for ops in (Ops(), ByDefinition())]
    for found, expected in zip(*results, strict=True):
        assert plain.distance({0: found}, {0: expected}) < 2e-5
