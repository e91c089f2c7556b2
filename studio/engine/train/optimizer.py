"""AdamW with clipping, and a step that is skipped, without asking the GPU, when its gradient is not finite."""

from typing import Any

import torch
from torch import Tensor

from studio.config import TrainingConfig
from studio.engine.distributed import ProcessGroup, is_sharded, local


class Optimizer:
    def __init__(self, model: Any, settings: TrainingConfig, processes: ProcessGroup) -> None:
        self.parameters: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._list = list(self.parameters.values())
        self._processes, self._max_norm = processes, settings.max_grad_norm
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for parameter in self._list:
            # Norms, biases and DoRA's magnitudes don't decay. One kernel cannot mix sharded and whole tensors.
            groups.setdefault((parameter.ndim > 1, is_sharded(parameter)), []).append(parameter)
        self._adam: Any = torch.optim.AdamW(
            [
                {"params": members, "weight_decay": settings.weight_decay * decays}
                for (decays, _), members in groups.items()
            ],
            fused=True,
        )
        # Allocated now, so that the trial of the largest batch meets the real memory use.
        for parameter in self._list:
            self._adam.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by the name under which a checkpoint holds them."""
        return {
            f"{name}.{key}": value
            for name, p in self.parameters.items()
            for key, value in self._adam.state[p].items()
        }

    def clear(self) -> None:
        for parameter in self._list:
            parameter.grad = None

    @torch.no_grad()
    def step(self, learning_rate: float, loss: Tensor, loss_scale: float) -> Tensor:
        """Applies and clears the gradients. Returns their norm before clipping."""
        self._processes.sum_gradients(self._list)
        grads = [parameter.grad for parameter in self._list if parameter.grad is not None]
        squares = torch.stack(torch._foreach_norm([local(grad) for grad in grads])).square()
        if any(map(is_sharded, grads)):
            copies = squares.new_tensor([1 if is_sharded(grad) else self._processes.size for grad in grads])
            squares = self._processes.all_reduce(squares / copies)
        norm = squares.sum().sqrt() / loss_scale
        factor = (self._max_norm / (norm + 1e-6)).clamp(max=1) if self._max_norm else torch.ones_like(norm)
        torch._foreach_mul_([local(grad) for grad in grads], factor / loss_scale)
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        bad = ~(norm + loss).isfinite()
        if bad.is_cuda and self._processes.size == 1:
            self._adam.grad_scale, self._adam.found_inf = (
                None,
                bad.float(),
            )  # The kernel itself skips the step.
            self._adam.step()
        elif not bad:
            self._adam.step()
        self.clear()
        return norm
