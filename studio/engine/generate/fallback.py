"""For models that take no packed row: transformers' own loop. A request joins only when the whole batch has ended."""

from collections import deque
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from studio.engine.forward.network import Network
from studio.engine.generate import sampling
from studio.engine.generate.requests import Generation
from studio.engine.model.layers import context_length, unwrapped

_MOST_REQUESTS = 32
_MOST_TOKENS = 4096  # of prompts, with their padding


class PaddedBatch:
    """`between_steps` ends the requests that have been cancelled."""

    def __init__(self, network: Network, between_steps: Callable[[], None]) -> None:
        self._network = network
        self._model = unwrapped(network.model)
        self._between_steps = between_steps

    def advance(self, waiting: deque[Generation]) -> None:
        generations: list[Generation] = []
        while waiting and (not generations or self._fit_together([*generations, waiting[0]])):
            generations.append(waiting.popleft())
        if generations:
            self._answer(generations)

    def _fit_together(self, generations: list[Generation]) -> bool:
        width = max(len(one.prompt) for one in generations)
        return (
            len(generations) <= _MOST_REQUESTS
            and len(generations) * width <= _MOST_TOKENS
            and width + max(one.limit for one in generations) <= context_length(self._model.config)
        )

    def _answer(self, generations: list[Generation]) -> None:
        device = self._network.device
        width = max(len(one.prompt) for one in generations)
        ids = [[0] * (width - len(one.prompt)) + one.prompt for one in generations]
        mask = [[0] * (width - len(one.prompt)) + [1] * len(one.prompt) for one in generations]

        def choose(_ids: Tensor, logits: Tensor) -> Tensor:
            """Leaves transformers one token to pick."""
            live = [row for row, one in enumerate(generations) if not one.answer]
            sampling.extend([generations[row] for row in live], logits[live].float())
            chosen = torch.tensor([one.ids[-1:] for one in generations], device=logits.device)
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def have_ended(*_: object, **__: object) -> Tensor:
            self._between_steps()
            return torch.tensor([bool(one.answer) for one in generations], device=device)

        # None of the sampling defaults that the model was published with.
        published = self._model.generation_config
        self._model.generation_config = transformers.GenerationConfig(
            max_new_tokens=max(one.limit for one in generations),
            do_sample=False,
            use_cache=True,
            pad_token_id=0,
        )
        try:
            with self._network.autocast():
                self._model.generate(
                    input_ids=torch.tensor(ids, device=device),
                    attention_mask=torch.tensor(mask, device=device),
                    logits_processor=transformers.LogitsProcessorList([choose]),
                    stopping_criteria=transformers.StoppingCriteriaList([have_ended]),
                )
        finally:
            self._model.generation_config = published
