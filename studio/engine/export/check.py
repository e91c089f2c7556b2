"""Compares a reloaded export with the trained model, with the models that it was trained from as controls."""

import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from studio.engine import hardware
from studio.engine.export.context import ExportContext
from studio.engine.export.effect import TopTokens, training_effect
from studio.engine.export.grading import Findings, grade
from studio.engine.export.task_check import TaskCheck
from studio.engine.export.text import ExportText
from studio.engine.generate.batching import padded_batches
from studio.engine.gguf.vocabulary import PROBE
from studio.engine.model import embeddings, sidecars
from studio.engine.model.merged import running_in_fp32
from studio.engine.text.template import Template
from studio.errors import StudioError
from studio.models.lookup import parent_of
from studio.models.trained import UNVERIFIED, TrainedModel
from studio.results.export import Check

SKIPPED = Check("skipped", "Not checked.")
_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class _Prediction:
    """For the n scored positions of a batch."""

    logprobs: Tensor  # [n, vocabulary]
    losses: Tensor  # [n]


@dataclass(frozen=True)
class _Scores:
    """A model beside the trained one. Each has a row for each scored position."""

    divergences: Tensor  # KL(trained ‖ model)
    agreements: Tensor
    losses: Tensor
    coarse: Tensor  # its log-probabilities of the trained model's likeliest tokens

    @property
    def kl(self) -> float:
        return float(self.divergences.double().mean().clamp(min=0))


class Reference:
    """What the trained model and its controls predict on the checked text. Made before anything is merged."""

    def __init__(self, context: ExportContext, text: ExportText) -> None:
        self._context = context
        self._text = text
        self._batches = list(padded_batches(text.checked, lambda one: len(one.tokens), _BATCH_TOKENS))
        self._top: list[TopTokens] = []
        self._trained: list[_Prediction] = []
        coarse = []
        trained = context.weights(context.model)
        self._rows = embeddings.count(trained)
        for prediction in self._predict(trained, "Running the trained model"):
            self._top.append(TopTokens.of(prediction.logprobs))
            coarse.append(self._top[-1].coarse(prediction.logprobs))
            # Half precision blurs the divergence by about 1e-7.
            self._trained.append(replace(prediction, logprobs=prediction.logprobs.half()))
        self._coarse = torch.cat(coarse)
        self._task = TaskCheck.of(context, text.examples, trained)
        self._controls = []
        controls, self._doubt = _controls(context)
        self._pruned = sidecars.is_pruned(context.model.folder) and not any(
            sidecars.is_pruned(control.folder) for control in controls
        )
        for model in controls:
            self._controls.append(self._control(model))
            hardware.release_memory()

    def compare(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        label: str,
        *,
        rounded: bool,
        advice: str,
    ) -> Check:
        """`rounded` says that the format is meant to lose some precision, and `advice` how to lose less."""
        file = self._score(model, label)
        same_tokens, same_prompt = self._compare_text(tokenizer)
        effects = [training_effect(self._coarse, control.coarse, file.coarse) for control in self._controls]
        effect = min(filter(None, effects), key=lambda one: one.kept + one.margin, default=None)
        findings = Findings(
            same_tokens=same_tokens,
            same_prompt=same_prompt,
            kl=file.kl,
            agreement=float(file.agreements.double().mean()),
            effect=effect,
            tokens=len(self._coarse),
            pruned=self._pruned,
            doubt=self._doubt,
        )
        base = self._controls[0] if self._controls else None
        verdict, summary = grade(findings, rounded=rounded, advice=advice)
        task_score = self._task.score(model, label) if self._task and verdict != "failed" else None
        if task_score and task_score.standing == "worse":
            verdict = "degraded"
            summary = f"Worse at its task than the trained model, by more than chance. {advice}".strip()
        return Check(
            verdict,
            summary,
            same_tokens,
            same_prompt,
            kl_divergence=_finite(findings.kl),
            top_token_agreement=findings.agreement,
            perplexity=self._perplexity(file.losses),
            trained_perplexity=self._perplexity(torch.cat([own.losses for own in self._trained])),
            tokens=findings.tokens,
            measured_on=self._text.origin,
            effect_kept=_finite(effect.kept) if effect else None,
            base_kl_divergence=_finite(base.kl) if base else None,
            base_perplexity=self._perplexity(base.losses) if base else None,
            task_score=task_score,
        )

    def _control(self, model: TrainedModel) -> _Scores:
        self._context.monitor.progress("Loading the base model")
        loaded = self._context.load(model)
        embeddings.resize(loaded, self._rows)
        return self._score(loaded, "Running the base model")

    def _score(self, model: PreTrainedModel, label: str) -> _Scores:
        batches = []
        for own, top, found in zip(self._trained, self._top, self._predict(model, label), strict=True):
            wanted = own.logprobs.float().log_softmax(-1)
            terms = torch.where(wanted > -math.inf, wanted.exp() * (wanted - found.logprobs), 0)
            agreements = top.ids[:, 0] == found.logprobs.argmax(-1)
            batches.append((terms.sum(-1), agreements, found.losses, top.coarse(found.logprobs)))
        return _Scores(*map(torch.cat, zip(*batches, strict=True)))

    def _perplexity(self, losses: Tensor) -> float | None:
        """On the first kind of text alone, so that training examples cannot flatter it."""
        first = self._text.checked[0].origin
        count = sum(passage.scored for passage in self._text.checked if passage.origin == first)
        return _finite(float(losses[:count].double().mean().exp()))

    def _compare_text(self, reloaded: PreTrainedTokenizerBase) -> tuple[bool, bool]:
        encoder = self._context.encoder
        text = self._text
        chats = [*text.prompts, [{"role": "user", "content": PROBE}]]
        prompts = list(map(encoder.template.prompt, chats))
        passages = [encoder.tokenizer.decode(passage.tokens.ids[1:]) for passage in text.checked]

        def ids(tokenizer: PreTrainedTokenizerBase, words: str) -> list[int]:
            return tokenizer(words, add_special_tokens=False).input_ids

        def splits_alike(words: str) -> bool:
            wanted = ids(encoder.tokenizer, words)
            # GGUF has no place for a tokenizer's NFC step, so no file could apply it.
            composed = unicodedata.normalize("NFC", words)
            return ids(reloaded, composed if ids(encoder.tokenizer, composed) == wanted else words) == wanted

        same_tokens = all(map(splits_alike, prompts if text.prompts else [PROBE, *passages]))
        return same_tokens, list(map(Template(reloaded).prompt, chats)) == prompts

    def _predict(self, model: PreTrainedModel, label: str) -> Iterator[_Prediction]:
        device = self._context.device
        for done, batch in enumerate(self._batches):
            self._context.monitor.progress(label, done, len(self._batches), "batches")
            # Padding comes after the text, where a causal model cannot see it.
            ids = pad_sequence([torch.tensor(one.tokens.ids).long() for one in batch], batch_first=True)
            scored = pad_sequence([torch.tensor(one.tokens.trained[1:]) for one in batch], batch_first=True)
            only_scored = model.get_output_embeddings().register_forward_pre_hook(
                lambda _, args, scored=scored: (args[0][scored.to(device)][None].float(),)
            )
            with running_in_fp32(model, device), only_scored:
                logits = model(input_ids=ids[:, :-1].to(device), use_cache=False).logits[0]
            logprobs = logits.float().log_softmax(-1).cpu()
            yield _Prediction(
                logprobs, torch.nn.functional.nll_loss(logprobs, ids[:, 1:][scored], reduction="none")
            )


def _controls(context: ExportContext) -> tuple[list[TrainedModel], str]:
    """What a file would be if it had lost the training: the base under the adapter, or the run's parent.

    With them comes the reason, if there is one, why they cannot show that it has not.
    """
    model = context.model
    controls = [model.bare()] if model.adapter else []
    if model.parent and not (model.base and model.base.fingerprint == model.parent.fingerprint):
        try:
            controls += filter(None, [parent_of(model, context.monitor)])
        except StudioError as error:
            return (
                controls,
                f"The training may be lost, as there is nothing to measure it from. {error.cause}",
            )
    return controls, UNVERIFIED if model.has_unverified_base else ""


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no other numbers.
