"""Answers a few pinned prompts at each evaluation, so that the user can watch them change."""

import numpy as np

from studio.engine import hardware
from studio.engine.evaluate import questions
from studio.engine.evaluate.questions import Question
from studio.engine.generate.generator import Generator
from studio.engine.generate.requests import Request, greedy
from studio.engine.model.layers import context_length
from studio.engine.train.session import Hook, Session
from studio.errors import StudioError
from studio.events import Progress, Samples

CANDIDATES = 24
LONG_PROMPT = 256
SHORTEST = 16
LONGEST = 128
# On a CPU, writing a token costs about as much as training on 25. This holds samples near 10% of a run.
TRAINED_PER_SAMPLED = 250


def pinned(session: Session) -> list[Question]:
    """The user's prompts, or held-out ones that are quick to read."""
    settings = session.config.evaluation
    encoder = session.encoder
    corpus = session.data.validation or session.data.train
    if not settings.prompts:
        # From all over the file, which may be sorted.
        places = np.random.default_rng(0).permutation(len(corpus))[:CANDIDATES]
        asked = filter(None, (questions.from_example(corpus, place) for place in places))
        found = sorted(asked, key=lambda question: max(len(question.ids), LONG_PROMPT))
        return found[: settings.samples]
    is_text = corpus.kind == "text"
    context = context_length(session.network.model.config)
    thinks = session.provenance.thinks
    own = [questions.from_text(encoder, prompt, thinks, is_text=is_text) for prompt in settings.prompts]
    if any(len(question.ids) >= context for question in own):
        raise StudioError(
            f"A pinned prompt is longer than the {context:,} tokens that this model holds.",
            "Shorten it.",
            field="evaluation.prompts",
        )
    return own


def sample_tokens(session: Session, asked: list[Question]) -> int:
    """Counted rather than timed, so that the same run always gives the same samples."""
    config = session.config
    if config.evaluation.sample_tokens != "auto":
        return config.evaluation.sample_tokens
    every = config.training.eval_every
    steps = (
        max(1, session.state.total_steps / 10) if every == "auto" else min(every, session.state.total_steps)
    )
    trained = steps * config.training.batch_size * float(session.data.train.lengths.mean())
    wanted = 2 * max((question.expected_tokens or LONGEST) + question.thought_tokens for question in asked)
    return max(SHORTEST, min(LONGEST, wanted, int(trained / TRAINED_PER_SAMPLED)))


class SampleHook(Hook):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._asked = pinned(session) if session.config.evaluation.samples else []

    def after_evaluation(self, step: int) -> None:
        session = self._session
        monitor = self._session.monitor
        if not self._asked or monitor.cancelled:
            return
        monitor.emit(Progress("Answering the sample prompts"))
        sampling = greedy(sample_tokens(session, self._asked))
        try:
            generator = Generator(session.network, session.encoder, monitor)
            found = dict(generator.run(Request(one.ids, sampling, one.tools) for one in self._asked))
        except RuntimeError as error:
            if not hardware.is_out_of_memory(error):
                raise
            self._asked = []
            monitor.warn("There is not enough memory to answer the sample prompts. Training goes on without.")
            return
        if not monitor.cancelled:
            prompts_shown = tuple(question.prompt for question in self._asked)
            answers = [found[index].answer for index in sorted(found)]
            monitor.emit(Samples(step, prompts_shown, tuple(answer.shown for answer in answers if answer)))
