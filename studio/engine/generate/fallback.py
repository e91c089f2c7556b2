"""For models that take no packed row: transformers' own loop. A request joins only when the whole batch has ended."""

from collections import deque
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from studio.engine.forward.network import Network
from studio.engine.generate import sampling
from studio.engine.generate.batching import padded_batches
from studio.engine.generate.requests import Generation
from studio.engine.model.layers import context_length, unwrapped

_MOST_REQUESTS = 32
_MOST_TOKENS = 4096  # of prompts, with their padding


class PaddedBatch:
    """`between_tokens` may end any request."""

    def __init__(self, network: Network, between_tokens: Callable[[], None]) -> None:
        self._network = network
        self._model = unwrapped(network.model)
        self._between_tokens = between_tokens

    def advance(self, waiting: deque[Generation]) -> None:
        """It ends where the longest fills the context. Any that are unfinished then are first in the next."""
        batches = padded_batches(waiting, lambda one: len(one.all_ids), _MOST_TOKENS, _MOST_REQUESTS)
        generations = [waiting.popleft() for _ in next(batches, ())]
        if generations:
            self._answer(generations)
            waiting.extendleft(one for one in reversed(generations) if not one.answer)

    def _answer(self, generations: list[Generation]) -> None:
        device = self._network.device
        prompts = [one.all_ids for one in generations]
        width = max(map(len, prompts))
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        wanted = max(one.limit - len(one.ids) for one in generations)

        def choose(_ids: Tensor, logits: Tensor) -> Tensor:
            """Leaves transformers one token to pick."""
            live = [row for row, one in enumerate(generations) if not one.answer]
            sampling.extend([generations[row] for row in live], logits[live].float())
            chosen = torch.tensor([one.ids[-1:] for one in generations], device=logits.device)
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def have_ended(*_: object, **__: object) -> Tensor:
            self._between_tokens()
            return torch.tensor([bool(one.answer) for one in generations], device=device)

        # None of the sampling defaults that the model was published with.
        published = self._model.generation_config
        self._model.generation_config = transformers.GenerationConfig(
            max_new_tokens=min(wanted, context_length(self._model.config) - width),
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
