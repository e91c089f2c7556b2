"""The loss that keeps a trained router from sending most tokens to a few experts (Fedus et al. 2022).

Over all the real tokens of a step and all its routers, let f_e be how often expert e is chosen and P_e its mean
probability. As in transformers, the loss is  experts · Σ_e f_e P_e.  Its least, for even use, is the number of active
experts.

f has no gradient, and P is a sum over tokens. So once a first pass has counted f for the whole step, each micro-batch
can add its own part of the gradient, and the result doesn't depend on how the step is split.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from studio.engine.forward.batches import Batch
from studio.engine.forward.network import Network
from studio.engine.model.layers import blocks, routers_in
from studio.engine.train.session import Session
from studio.models.targets import active_experts


class RouterBalance:
    def __init__(self, network: Network, routers: list[nn.Module], coefficient: float) -> None:
        self._network = network
        self._routers = routers
        self._coefficient = coefficient
        self._active = active_experts(network.model.config.to_dict())

    @classmethod
    def of(cls, session: Session) -> "RouterBalance | None":
        """None unless the routers are trained, and their family balances them by a loss."""
        model = session.network.model
        routers = list(routers_in(blocks(model)))
        is_trained = any(weight.requires_grad for router in routers for weight in router.parameters())
        own = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
        wanted = session.config.training.router_balance
        if not is_trained or own is None:
            if wanted not in ("auto", 0):
                reason = "this family has no such loss" if is_trained else "no router is trained"
                session.monitor.warn(f"The router balance setting has no effect, since {reason}.")
            return None
        coefficient = own if wanted == "auto" else wanted
        if not coefficient:
            return None
        session.monitor.log(f"The routers are trained, with a load-balancing loss of weight {coefficient:g}.")
        return cls(session.network, routers, coefficient)

    @torch.no_grad()
    def tally(self, batch: Batch) -> Tensor:
        """[2, experts]: how often each expert is chosen, and the sum of its probabilities. Tallies add up."""
        with self.recording() as logits:
            self._network.hidden(batch)
        weights = _real_tokens(batch)
        chosen = (
            torch.zeros_like(one, dtype=torch.float32).scatter_(1, one.topk(self._active).indices, 1.0)
            for one in logits
        )
        times = torch.stack([weights @ one for one in chosen]).sum(0)
        return torch.stack([times, _probabilities(logits, weights)])

    def value(self, tally: Tensor) -> Tensor:
        """The loss of a whole step, before the coefficient."""
        return self._slopes(tally) @ tally[1]

    def part(self, tally: Tensor, logits: list[Tensor], batch: Batch) -> Tensor:
        """What one micro-batch adds to the loss of the step that `tally` counts, after the coefficient."""
        return self._coefficient * self._slopes(tally) @ _probabilities(logits, _real_tokens(batch))

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Each router's logits, [tokens, experts]. The hook computes nothing, as a checkpoint runs without it."""
        logits: list[Tensor] = []

        def record(_router: nn.Module, _args: object, output: Tensor | tuple[Tensor, ...]) -> None:
            outputs = [output] if isinstance(output, Tensor) else output
            scores = [one for one in outputs if isinstance(one, Tensor) and one.is_floating_point()]
            logits.append(max(scores, key=lambda one: one.shape[-1]).flatten(0, -2))

        with ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(record))
            yield logits

    def _slopes(self, tally: Tensor) -> Tensor:
        """Of the loss, by each expert's sum of probabilities."""
        times = tally[0]
        decisions = times.sum() / self._active
        return len(times) * times / decisions**2


def _probabilities(logits: list[Tensor], weights: Tensor) -> Tensor:
    """[experts]: summed over the tokens and the routers."""
    return torch.stack([weights @ one.float().softmax(-1) for one in logits]).sum(0)


def _real_tokens(batch: Batch) -> Tensor:
    """For each place in the flattened batch, how many examples' tokens it holds: none if it is padding or filler,
    and several if it is in a shared start."""
    if batch.packing is None:
        assert batch.mask is not None
        return batch.mask.flatten().float()
    count = sum(batch.packing.keys[: batch.sequences])
    slots = batch.packing.key_slots
    slots = torch.arange(count, device=batch.ids.device) if slots is None else slots[:count]
    weights = torch.zeros(batch.ids.numel(), device=slots.device)
    return weights.index_add_(0, slots, weights.new_ones(count))
