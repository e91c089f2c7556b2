"""AdamW with clipping, and a step that is skipped, without asking the GPU, when its gradient is not finite."""

import torch
from torch import Tensor, nn

from studio.config import TrainingConfig
from studio.engine import compat
from studio.engine.distributed import ProcessGroup, is_sharded, local


class Optimizer:
    def __init__(self, model: nn.Module, settings: TrainingConfig, processes: ProcessGroup) -> None:
        self.parameters: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._list = list(self.parameters.values())
        self._processes = processes
        self._max_norm = settings.max_grad_norm
        narrow = _matrices(model) if settings.optimizer == "adamw_8bit" else []
        self._adam_8bit = None
        if narrow:
            from studio.engine.train.adam_8bit import Adam8bit

            self._adam_8bit = Adam8bit(narrow, settings.weight_decay)
        in_8_bits = set(narrow)
        whole = [parameter for parameter in self._list if parameter not in in_8_bits]
        groups: dict[tuple[bool, bool], list[Tensor]] = {} if whole else {(True, False): []}
        for parameter in whole:
            # Norms, biases and DoRA's magnitudes don't decay. One kernel cannot mix sharded and whole tensors.
            groups.setdefault((parameter.ndim > 1, is_sharded(parameter)), []).append(parameter)
        self._adam = torch.optim.AdamW(
            [
                {"params": members, "weight_decay": settings.weight_decay * decays}
                for (decays, _), members in groups.items()
            ],
            fused=True,
        )
        # Allocated now, so that the trial of the largest batch meets the real memory use.
        for parameter in whole:
            compat.allocate_moments(self._adam, parameter)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by the name under which a checkpoint holds them."""
        states = {**self._adam.state, **(self._adam_8bit.state if self._adam_8bit else {})}
        return {
            f"{name}.{key}": value
            for name, parameter in self.parameters.items()
            for key, value in states[parameter].items()
        }

    def clear(self) -> None:
        for parameter in self._list:
            parameter.grad = None

    @torch.no_grad()
    def step(self, learning_rate: float, loss: Tensor, loss_scale: float) -> Tensor:
        """Applies and clears the gradients, each times min(1, max_norm / norm). Returns the norm before that."""
        self._processes.sum_gradients(self._list)
        grads = [parameter.grad for parameter in self._list if parameter.grad is not None]
        shards = [local(grad) for grad in grads]
        squares = compat.norms(shards).square()
        if any(map(is_sharded, grads)):
            copies = squares.new_tensor([1 if is_sharded(grad) else self._processes.size for grad in grads])
            squares = self._processes.all_reduce(squares / copies)
        norm = squares.sum().sqrt() / loss_scale
        factor = (self._max_norm / (norm + 1e-6)).clamp(max=1) if self._max_norm else torch.ones_like(norm)
        compat.scale_(shards, factor / loss_scale)
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        skip = ~(norm + loss).isfinite()
        if skip.is_cuda and self._processes.size == 1 and not self._adam_8bit:
            compat.step_unless(self._adam, skip)
        elif not skip:
            self._adam.step()
            if self._adam_8bit:
                self._adam_8bit.step(learning_rate)
        self.clear()
        return norm


def _matrices(model: nn.Module) -> list[Tensor]:
    """The trained ones, but for lookup tables: a rare token's moments would round to nothing."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return [one for one in trained if one.ndim > 1 and one.is_contiguous() and one not in tables]
