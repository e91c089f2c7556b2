"""Chooses the next token of many answers at once, each by its own settings and constraint."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from studio.engine.forward.batches import to_device
from studio.engine.generate.requests import Generation

_COLDEST = 1e-4  # Dividing by less would overflow, and picks the likeliest token anyway.
_LEAST_TOP_P = 1e-30  # Less could round to 0, which would reject even the likeliest token.
_REJECTED = -1


def extend(generations: Sequence[Generation], logits: Tensor) -> None:
    """Adds a token to each. `logits` [generations, vocabulary] is in fp32, and is overwritten."""
    reporting = [row for row, one in enumerate(generations) if one.request.logprobs is not None]
    logprobs = _rows(logits, reporting).log_softmax(1) if reporting else None
    for row, generation in enumerate(generations):
        if generation.request.constraint:
            logits[row] = generation.request.constraint.mask(logits[row])
        if generation.request.sampling.repetition_penalty != 1:
            _penalize_(logits[row], generation)
    tokens = _choose(generations, logits)
    if logprobs is not None:
        _report([generations[row] for row in reporting], logprobs, [tokens[row] for row in reporting])
    for generation, token in zip(generations, tokens, strict=True):
        generation.add(token)


def _choose(generations: Sequence[Generation], logits: Tensor) -> list[int]:
    warm = [row for row, one in enumerate(generations) if one.request.sampling.temperature >= _COLDEST]
    if len(warm) == len(generations):
        return _draw(generations, logits)
    tokens = logits.argmax(1).tolist()
    drawn = _draw([generations[row] for row in warm], _rows(logits, warm)) if warm else []
    for row, token in zip(warm, drawn, strict=True):
        tokens[row] = token
    return tokens


def _draw(generations: Sequence[Generation], logits: Tensor) -> list[int]:
    """Top-p by rejection, since sorting the vocabulary would take longer than the model's step.

    A token is in the nucleus if the likelier ones add up to less than p. If the drawn one is not, neither is any
    that is no likelier, and the next draw is among the rest.
    """
    settings = [generation.request.sampling for generation in generations]
    device = logits.device
    weights = logits.div_(_column([one.temperature for one in settings], device)).softmax(1)
    if any(one.top_k for one in settings):
        weights = _top_k(weights, [one.top_k for one in settings])
    limits = _column(
        [max(one.top_p, _LEAST_TOP_P) if one.top_p < 1 else math.inf for one in settings], device
    )
    tokens = [_REJECTED] * len(generations)
    rows = list(range(len(generations)))
    while True:
        running = weights.cumsum(1)
        targets = _column([generations[row].random.random() for row in rows], device) * running[:, -1:]
        picks = torch.searchsorted(running, targets, right=True).clamp_max_(weights.shape[1] - 1)
        picked = weights.gather(1, picks)
        weights = weights.masked_fill_(weights <= picked, 0)
        # Rounding in the running sum can land on a token that has no weight.
        is_outside = (weights.sum(1, keepdim=True) >= limits) | (picked == 0)
        found = picks.masked_fill_(is_outside, _REJECTED).flatten().tolist()
        for row, token in zip(rows, found, strict=True):
            tokens[row] = token
        again = [place for place, token in enumerate(found) if token == _REJECTED]
        if not again:
            return tokens
        rows = [rows[place] for place in again]
        weights = _rows(weights, again)
        limits = _rows(limits, again)


def _top_k(weights: Tensor, counts: list[int]) -> Tensor:
    """A count of 0 keeps all. Each row adds up to 1 again."""
    kept = np.array(counts).clip(max=weights.shape[1])
    likeliest = torch.nn.functional.pad(weights.topk(int(kept.max())).values, (1, 0))
    least = likeliest.gather(1, to_device(kept[:, None], weights.device))
    weights = weights.masked_fill_(weights < least, 0)
    return weights.div_(weights.sum(1, keepdim=True))


def _penalize_(logits: Tensor, generation: Generation) -> None:
    """Keskar et al. 2019, on the tokens of the prompt and of the answer."""
    penalty = generation.request.sampling.repetition_penalty
    seen = to_device(np.unique(generation.all_ids), logits.device)
    scores = logits[seen]
    logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)


def _report(generations: list[Generation], logprobs: Tensor, tokens: list[int]) -> None:
    counts = [generation.request.logprobs or 0 for generation in generations]
    own = logprobs.gather(1, to_device(np.array(tokens)[:, None], logprobs.device)).flatten().tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(max(counts), logprobs.shape[1])))
    for row, generation in enumerate(generations):
        generation.logprobs.append(own[row])
        generation.alternatives.append(list(zip(ids[row], values[row], strict=True))[: counts[row]])


def _column(values: list[float], device: torch.device) -> Tensor:
    return to_device(np.array(values, np.float32)[:, None], device)


def _rows(values: Tensor, rows: list[int]) -> Tensor:
    return values if len(rows) == len(values) else values[to_device(np.array(rows), values.device)]
