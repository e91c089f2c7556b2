"""Distillation (Hinton et al. 2015): the student imitates a teacher's softened predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from studio.engine.forward.batches import Batch
from studio.engine.forward.logprobs import per_token
from studio.engine.forward.network import Network
from studio.engine.model.loader import load_model
from studio.engine.text.same_tokens import require_same_tokens
from studio.engine.text.tokenizer import load_tokenizer
from studio.engine.train.objectives.base import Objective
from studio.engine.train.session import Session
from studio.errors import StudioError
from studio.models import resolve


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
        config, monitor, name = self.session.config, self.session.monitor, str(self.settings.teacher)
        trust = config.trust_remote_code
        theirs = load_tokenizer(resolve(name, monitor, weights=False), trust_remote_code=trust)
        require_same_tokens(
            (config.model, self.session.encoder.tokenizer),
            (name, theirs),
            "Choose a teacher of the student's family, or a size preset as the student.",
            "objective.teacher",
        )
        device, dtype = self.network.device, self.network.dtype
        bits = self.settings.teacher_bits
        model = load_model(resolve(name, monitor), device, dtype, monitor, bits=bits, trust_remote_code=trust)
        return Network(model.requires_grad_(False), dtype, fused=config.training.fused)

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
