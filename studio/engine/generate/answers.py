"""Answers from a model, in batches and streamed, without disturbing a training run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import transformers

from studio.config.chat import SamplingConfig
from studio.engine.model.layers import CausalLM, context_length, unwrapped
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.evaluation import Answer

UNFINISHED_CHARACTER = "\ufffd"


def greedy(max_tokens: int) -> SamplingConfig:
    return SamplingConfig(temperature=0, max_tokens=max_tokens)


def generate(
    model: CausalLM,
    encoder: Encoder,
    prompts: Sequence[Sequence[int]],
    sampling: SamplingConfig,
    monitor: Monitor,
    *,
    on_text: Callable[[str], None] | None = None,
    deadline: float = float("inf"),
) -> list[Answer]:
    """Answers all `prompts` in one batch, and passes the first one's text to `on_text` as it comes.

    Cancelling, or reaching `deadline` on the monotonic clock, returns the answers as far as they got.
    """
    model = unwrapped(model)
    width = max(map(len, prompts))
    context = context_length(model.config)
    if width >= context:
        raise StudioError(
            f"The conversation has {width:,} tokens, and this model holds {context:,}.",
            "Shorten it, or start a new one.",
        )
    highest = int(max(map(max, prompts)))
    if highest >= len(model.get_input_embeddings().weight):
        token = encoder.tokenizer.convert_ids_to_tokens(highest)
        raise StudioError(f"The model has no embedding for the token {token}.", "Leave it out.")
    limit = min(sampling.max_tokens, context - width)
    device = model.get_input_embeddings().weight.device
    ids = torch.tensor([[0] * (width - len(row)) + [*map(int, row)] for row in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=device)
    stream = _Stream(encoder, on_text) if on_text else None

    def interrupted(so_far: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        if stream:
            stream.update(so_far[0, width:].tolist())
        return torch.full((len(so_far),), monitor.cancelled or time.monotonic() > deadline, device=device)

    settings = transformers.GenerationConfig(
        max_new_tokens=limit, do_sample=False, use_cache=True, eos_token_id=encoder.stop_ids, pad_token_id=0
    )
    with _answering(model, settings):
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            logits_processor=_processors(sampling, device),
            stopping_criteria=transformers.StoppingCriteriaList([interrupted]),
        )
    answers = [_answer(encoder, row, limit) for row in output[:, width:].tolist()]
    if stream:
        stream.send(answers[0].text)
    return answers


@contextmanager
def _answering(
    model: transformers.PreTrainedModel, settings: transformers.GenerationConfig
) -> Iterator[None]:
    """Evaluation mode, and none of the sampling defaults that the model was published with."""
    modes = [(module, module.training) for module in model.modules()]
    published = model.generation_config
    model.generation_config = settings
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.generation_config = published
        for module, training in modes:
            module.training = training


def _processors(sampling: SamplingConfig, device: torch.device) -> transformers.LogitsProcessorList:
    steps = transformers.LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if sampling.temperature < 1e-4:  # Dividing by less would overflow, and picks the likeliest token anyway.
        return steps
    steps.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
    if sampling.top_k:
        steps.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        steps.append(transformers.TopPLogitsWarper(sampling.top_p))
    steps.append(GumbelNoise(sampling.seed, device))
    return steps


class GumbelNoise:
    """Makes the largest logit a draw from the softmax, without touching torch's global generator."""

    def __init__(self, seed: int | None, device: torch.device) -> None:
        self._generator = torch.Generator(device)
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        waits = torch.empty_like(scores).exponential_(generator=self._generator)
        return scores - waits.clamp_min(torch.finfo(scores.dtype).tiny).log()


def _answer(encoder: Encoder, ids: list[int], limit: int) -> Answer:
    end = next((place for place, token in enumerate(ids) if token in encoder.stop_ids), len(ids))
    text = encoder.decode(ids[:end])
    if end < len(ids):
        return Answer(text, end, "stop")
    return Answer(text, end, "length" if end >= limit else "cut")


class _Stream:
    """Sends each new piece of text, holding back a character until all its bytes have come."""

    def __init__(self, encoder: Encoder, on_text: Callable[[str], None]) -> None:
        self._encoder = encoder
        self._on_text = on_text
        self._sent = 0

    def update(self, ids: list[int]) -> None:
        self.send(_answer(self._encoder, ids, len(ids)).text.rstrip(UNFINISHED_CHARACTER))

    def send(self, text: str) -> None:
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
