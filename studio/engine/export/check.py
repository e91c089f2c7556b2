"""Compares a reloaded export with the trained model, and says in plain words how it came out."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from studio.engine.export.examples import Examples
from studio.engine.export.subject import Subject
from studio.engine.gguf.vocabulary import PROBE
from studio.engine.model.merged import running_in_fp32
from studio.engine.text.template import Template
from studio.engine.text.tokens import Tokens
from studio.results.export import Check, CheckVerdict

# Limits on the mean KL divergence, in nats per token.
SAME, UNROUNDED_LIMIT, CLOSE, BROKEN = 0.002, 0.02, 0.1, 1.0
SKIPPED = Check("skipped", "Not checked.")
_BATCH_TOKENS = 1024


class _Prediction(NamedTuple):
    """A row for each scored position of a batch."""

    logprobs: Tensor
    top: Tensor
    loss: Tensor


class Reference:
    """What the trained model predicts on the checked examples. Made before anything is merged."""

    def __init__(self, subject: Subject, examples: Examples) -> None:
        self._subject, self._examples = subject, examples
        # Half precision blurs the divergence by about 1e-7.
        self._predictions = [
            one._replace(logprobs=one.logprobs.half())
            for one in self._predict(subject.model, "Running the trained model")
        ]

    def compare(self, model: Any, tokenizer: Any, label: str, *, rounded: bool) -> Check:
        """`rounded` says that the format is meant to lose some precision."""
        rows = []
        for own, found in zip(self._predictions, self._predict(model, label), strict=True):
            wanted = own.logprobs.float().log_softmax(-1)
            divergence = torch.where(wanted > -math.inf, wanted.exp() * (wanted - found.logprobs), 0).sum(-1)
            rows.append(torch.stack([divergence, (own.top == found.top).float(), found.loss, own.loss], 1))
        table = torch.cat(rows).double()
        means = table.mean(0)
        kl, agreement, perplexity, trained = (*means[:2].clamp(min=0).tolist(), *means[2:].exp().tolist())
        same_tokens, same_prompt = self._compare_text(tokenizer)
        verdict, summary = judge(same_tokens, same_prompt, kl, agreement, rounded=rounded)
        return Check(
            verdict,
            summary,
            same_tokens,
            same_prompt,
            kl_divergence=_finite(kl),
            top_token_agreement=agreement,
            perplexity=_finite(perplexity),
            trained_perplexity=_finite(trained),
            tokens=len(table),
            measured_on=self._examples.origin,
        )

    def _compare_text(self, reloaded: Any) -> tuple[bool, bool]:
        own, examples = self._subject.tokenizer, self._examples
        chats = [*examples.prompts, [{"role": "user", "content": PROBE}]]
        prompts = list(map(self._subject.encoder.template.prompt, chats))
        texts = (
            prompts if examples.prompts else [PROBE, *(own.decode(one.ids[1:]) for one in examples.checked)]
        )
        ids = [tokenizer(texts, add_special_tokens=False).input_ids for tokenizer in (own, reloaded)]
        return ids[0] == ids[1], list(map(Template(reloaded).prompt, chats)) == prompts

    def _predict(self, model: Any, label: str) -> Iterator[_Prediction]:
        device, batches = self._subject.device, list(_batches(self._examples.checked))
        for done, batch in enumerate(batches):
            self._subject.monitor.progress(label, done, len(batches), "batches")
            # Padding comes after the text, where a causal model cannot see it.
            ids = pad_sequence([torch.tensor(one.ids).long() for one in batch], batch_first=True)
            scored = pad_sequence([torch.tensor(one.trained[1:]) for one in batch], batch_first=True).to(
                device
            )
            with (
                running_in_fp32(model, device),
                model.get_output_embeddings().register_forward_pre_hook(
                    lambda _, args, scored=scored: (args[0][scored][None].float(),)
                ),
            ):
                logits = model(input_ids=ids[:, :-1].to(device), use_cache=False).logits[0]
            logprobs = logits.float().log_softmax(-1).cpu()
            loss = torch.nn.functional.nll_loss(logprobs, ids[:, 1:][scored.cpu()], reduction="none")
            yield _Prediction(logprobs, logprobs.argmax(-1), loss)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no other numbers.


def _batches(items: list[Tokens]) -> Iterator[list[Tokens]]:
    batch: list[Tokens] = []
    for item in items:
        if batch and max(map(len, [*batch, item])) * (len(batch) + 1) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(item)
    yield batch


def judge(
    same_tokens: bool, same_prompt: bool, kl: float, agreement: float, *, rounded: bool
) -> tuple[CheckVerdict, str]:
    if not same_tokens:
        return "failed", "Do not use it: it splits text into other tokens than the trained model does."
    if not same_prompt:
        return "failed", "Do not use it: its chat template writes another prompt than the trained model's."
    if not math.isfinite(kl):
        return "failed", "Do not use it: its predictions are not numbers."
    agrees = f"the same next token {agreement:.1%} of the time"
    if kl > (BROKEN if rounded else UNROUNDED_LIMIT):
        return "failed", f"Do not use it: it does not behave like the trained model ({agrees})."
    if kl > CLOSE:
        return "degraded", f"Noticeably worse than the trained model: {agrees}. Try a larger type."
    return "passed", f"{'Matches' if kl <= SAME else 'Close to'} the trained model: {agrees}."
