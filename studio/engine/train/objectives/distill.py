"""Distillation (Hinton et al. 2015): the student imitates a teacher's softened predictions."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from studio.engine.forward.batches import Batch
from studio.engine.forward.logprobs import per_token
from studio.engine.forward.network import Network
from studio.engine.model.loader import load
from studio.engine.train.objectives.base import Objective
from studio.engine.train.session import Session
from studio.errors import StudioError


def soft_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T² KL(teacher || student) for each row of logits. T² keeps the gradient's size as T changes."""
    ours, theirs = (nn.functional.log_softmax(logits / temperature, -1) for logits in (student, teacher))
    return temperature**2 * nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


class Distill(Objective):
    metrics = ("soft_loss", "hard_loss")

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        try:
            self._teacher = self._load_teacher()
        except StudioError as error:
            raise StudioError(error.cause, error.remedy, field="objective.teacher") from None
        # Both models read the same batch, so it is laid out in a way that both can take.
        if not (self._teacher.packed and self.network.packed):
            for network in (self._teacher, self.network):
                network.packed = False
                network.unfuse()
        # Rows past the last token only pad the embeddings, differently in each model.
        known = max(session.encoder.tokenizer.get_vocab().values()) + 1
        self._tokens = min(known, self._teacher.head.vocabulary, self.network.head.vocabulary)

    def _load_teacher(self) -> Network:
        assert self.session.teacher
        teacher = replace(self.session.teacher, bits=self.settings.teacher_bits)
        dtype = self.network.dtype
        if dtype != torch.float32 and not teacher.adapter:  # Autocast would round fp32 weights anyway.
            teacher = replace(teacher, precision=None)
        model = load(teacher, self.network.device, dtype, self.session.monitor)
        return Network(model.requires_grad_(False), dtype, fused=self.session.config.training.fused)

    def loss(self, batch: Batch, keys: Sequence[int]) -> tuple[Tensor, ...]:
        with torch.no_grad():
            theirs = self._teacher.hidden(batch)
        losses = per_token(
            self.network.head, self._losses, self.network.hidden(batch), theirs, batch.targets
        ).sum(0)
        return losses[0], losses[1].detach(), losses[2].detach()

    def _losses(self, logits: Tensor, teacher_hidden: Tensor, targets: Tensor) -> Tensor:
        """For a chunk of tokens, so that neither model's logits are ever held whole."""
        with torch.no_grad():
            theirs = self._teacher.head(teacher_hidden)[:, : self._tokens]
        soft = soft_loss(logits[:, : self._tokens], theirs, self.settings.temperature)
        hard = nn.functional.cross_entropy(logits, targets, reduction="none")
        alpha = self.settings.alpha
        return torch.stack([alpha * soft + (1 - alpha) * hard, soft.detach(), hard.detach()], 1)
