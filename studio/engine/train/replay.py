"""Replay: each step also trains on a few of the starting model's own answers, so that it forgets less.

Before the first step, the model answers some general prompts. At each token, its likeliest candidates and their
probabilities p are kept. With q the probabilities that the model gives them now, the loss of that token is

    Σ_i p_i log(p_i / q_i),  over the candidates and one more class for all other tokens.

That is a lower bound on KL(starting model || model), and needs no second model in memory. Unlike cross-entropy on the
drawn token, it is 0 until the model moves, so a few answers can be used many times without being learnt by heart.
"""

import math
import random
import tomllib
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from studio import files, paths
from studio.config.chat import SamplingConfig
from studio.config.training import REPLAY_TOKENS
from studio.engine import hardware
from studio.engine.evaluate import questions
from studio.engine.forward.batches import to_device
from studio.engine.forward.logprobs import per_token
from studio.engine.generate.generator import Generator
from studio.engine.generate.requests import Generation, Request
from studio.engine.text.tokens import Tokens
from studio.engine.train.session import Session
from studio.errors import Damaged, StudioError

FORMAT_VERSION = 1
_CANDIDATES = 32
_LABEL = "Writing the answers to replay"


@dataclass(frozen=True)
class OwnAnswer:
    prompt: list[int]
    ids: list[int]
    candidates: list[list[int]]  # for each of `ids`
    logprobs: list[list[float]]  # of the candidates

    @classmethod
    def of(cls, generation: Generation) -> "OwnAnswer":
        candidates = [[token for token, _ in place] for place in generation.alternatives]
        logprobs = [[value for _, value in place] for place in generation.alternatives]
        return cls(generation.prompt, generation.ids, candidates, logprobs)

    @property
    def tokens(self) -> Tokens:
        ids = np.array(self.prompt + self.ids)
        return Tokens(ids, np.arange(len(ids)) >= len(self.prompt))


@dataclass(frozen=True)
class _Stored:
    answers: list[OwnAnswer]


def divergence(logits: Tensor, candidates: Tensor, logprobs: Tensor) -> Tensor:
    """[tokens], from `logits` [tokens, vocabulary] and the other two [tokens, candidates]."""
    others = logits.scatter(1, candidates, -math.inf).logsumexp(1, keepdim=True)
    ours = torch.cat([logits.gather(1, candidates), others], 1).log_softmax(1)
    likeliest = logprobs.exp()
    theirs = torch.cat([likeliest, (1 - likeliest.sum(1, keepdim=True)).clamp_min(0)], 1)
    return torch.nn.functional.kl_div(ours, theirs, reduction="none").sum(1)


class Replay:
    def __init__(self, session: Session) -> None:
        if session.sharded:
            raise StudioError(
                "A sharded model cannot write the answers to replay.",
                "Set training.sharding to false, or training.replay to 0.",
                field="training.replay",
            )
        self._session = session
        self._answers: list[OwnAnswer] = []

    def prepare(self) -> None:
        """Called while the model is still as the run starts, also when the run is resumed."""
        processes = self._session.processes
        self._answers = processes.broadcast(self._kept_or_written() if processes.is_leader else [])

    def draw(self, seed: int) -> list[OwnAnswer]:
        """Those of the step with this seed."""
        return random.Random(seed).sample(self._answers, self._session.config.training.replay)

    def loss(self, answers: list[OwnAnswer]) -> Tensor:
        """Summed over their tokens."""
        network = self._session.network
        batch = network.collate([(answer.tokens,) for answer in answers])
        candidates = np.concatenate([answer.candidates for answer in answers], dtype=np.int64)
        logprobs = np.concatenate([answer.logprobs for answer in answers], dtype=np.float32)
        kept = (to_device(values, network.device) for values in (candidates, logprobs))
        return per_token(network.head, divergence, network.hidden(batch), *kept).sum()

    def _kept_or_written(self) -> list[OwnAnswer]:
        path = self._session.folder.replay
        if self._session.state.step and path.exists():
            with suppress(Damaged):
                return files.read_record(path, _Stored, FORMAT_VERSION).answers
        with hardware.needing_memory("write the answers to replay", "Set training.replay to 0."):
            answers = self._write()
        hardware.release_memory()
        files.write_record(path, _Stored(answers), FORMAT_VERSION)
        return answers

    def _write(self) -> list[OwnAnswer]:
        session = self._session
        monitor = session.monitor
        requests = self._requests()
        generator = Generator(session.network, session.encoder, monitor)
        generations = [generator.submit(request) for request in requests]
        while generator.busy:  # They end at about the same time, so progress counts their tokens.
            written = sum(REPLAY_TOKENS if one.answer else len(one.ids) for one in generations)
            monitor.progress(_LABEL, written, len(requests) * REPLAY_TOKENS, "tokens")
            generator.step()
        monitor.check()  # Cancelling cuts them short.
        return list(map(OwnAnswer.of, generations))

    def _requests(self) -> list[Request]:
        session = self._session
        bundled = tomllib.loads(paths.resource("replay.toml").read_text(encoding="utf-8"))
        asked = [
            questions.from_text(session.encoder, prompt, session.parent.thinks, is_text=kind == "openings")
            for kind, prompts in bundled.items()
            for prompt in prompts
        ]
        sampling = SamplingConfig(temperature=1, top_p=1, max_tokens=REPLAY_TOKENS)
        return [
            Request(question.ids, sampling.changed({"seed": seed}), logprobs=_CANDIDATES)
            for seed, question in enumerate(asked)
        ]
