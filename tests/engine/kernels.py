"""Calls each step of an `Ops` on seeded inputs, forward and backward, so that two of them can be compared."""

import torch
import torch.nn.functional as F

from studio.engine.forward.batches import Packing
from studio.engine.forward.kernels.normalized import normalized
from studio.engine.forward.kernels.ops import Norm, Rope
from studio.engine.forward.sequences import Sequences

LENGTHS = [70, 1, 64, 135, 2]
TOKENS = sum(LENGTHS)


def sequences(lengths=LENGTHS, device="cpu"):
    bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    return Sequences(Packing(lengths, lengths, bounds, bounds, None))


class Steps:
    """Each method returns a list of tensors."""

    def __init__(self, ops, device, dtype):
        self.ops = ops
        self.device = device
        self.dtype = dtype
        self.sequences = sequences(device=device)
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def differentiated(self, step, *inputs):
        leaves = [one.requires_grad_() for one in inputs]
        y = step(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, self.normal(*y.shape))]

    def norm(self):
        x, grad, residual_grad = self.normal(3, 9, 2304)
        norm = Norm(self.normal(2304).float(), 1e-6)
        found = [self.ops.normalize(x, norm), self.ops.normalize_backward(grad, x, norm)]
        return [*found, *self.ops.prenorm_backward_(grad, x, norm, residual_grad)]

    def heads(self):
        found = []
        for norm in (None, Norm(self.normal(80).float(), 1e-6)):
            for rotated in (80, 20):
                angles = self.normal(9, rotated // 2).repeat(1, 2)
                rope = Rope(angles.cos(), angles.sin(), 2 if rotated == 20 else None)
                found += self.differentiated(
                    lambda x, norm=norm, rope=rope: normalized(self.ops, x[:, 1:7:2], norm, rope),
                    self.normal(9, 8, 80),
                )
        return found

    def glu(self):
        found = []
        for gelu in (False, True):
            gate_up = self.normal(9, 4608)
            found += [
                self.ops.glu(gate_up, gelu),
                *self.ops.glu_backward_(self.normal(9, 2304), gate_up, gelu),
            ]
        return found

    def weighted_glu(self):
        found = []
        for gelu, width in ((False, 768), (True, 2880)):
            gate_up, weights = self.normal(9, 2 * width), self.normal(9, 1)
            found += [
                self.ops.weighted_glu(gate_up, weights, gelu),
                *self.ops.weighted_glu_backward_(self.normal(9, width), gate_up, weights, gelu),
            ]
        return found

    def logprob(self):
        found = []
        for scale, softcap in ((1.0, None), (0.5, 7.0)):
            logits = 5 * self.normal(9, 20_003)
            targets = torch.arange(9, device=self.device) * 2500
            found += [self.ops.logprob_(logits, targets, scale, softcap), logits]
        return found

    def convolve(self):
        found = []
        for silu, bias in ((True, None), (False, self.normal(300))):
            options = (self.normal(300, 4), bias, self.sequences)
            found += self.differentiated(
                lambda x, options=options, silu=silu: self.ops.convolve(x[:, 16:316], *options, silu=silu),
                self.normal(TOKENS, 320),
            )
        return found

    def gated_norm(self):
        weight = self.normal(48)
        return self.differentiated(
            lambda x, gate: self.ops.gated_norm(x, gate[:, 1:4], weight, 1e-6),
            self.normal(9, 3, 48),
            self.normal(9, 5, 48),
        )

    def scan_inputs(self, key_width, width):
        q, k = (F.normalize(self.normal(TOKENS, 2, key_width), dim=-1) for _ in range(2))
        rates = torch.tensor([0.003, 0.03, 0.3, 10], device=self.device)
        g = -self.normal(TOKENS, 4).float().abs() * rates
        return q, k, self.normal(TOKENS, 4, width), g, self.normal(TOKENS, 4).float().sigmoid()

    def delta_rule(self, key_width=128, width=128):
        inputs = self.scan_inputs(key_width, width)
        return self.differentiated(lambda *some: self.ops.scan(*some, self.sequences), *inputs)

    def mamba(self, key_width=128, width=64):
        inputs = self.scan_inputs(key_width, width)[:-1]
        return self.differentiated(lambda *some: self.ops.scan(*some, None, self.sequences), *inputs)


STEPS = ["norm", "heads", "glu", "weighted_glu", "logprob", "convolve", "gated_norm", "delta_rule", "mamba"]
