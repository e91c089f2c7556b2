"""Conversations as version 1 wrote them, so that its runs go on, and are judged, with the tokens they had."""

import os

from studio.data.examples import Message, Tools
from studio.engine.text.jinja import MARK, REPLY
from studio.engine.text.template import Template


class Version1Template(Template):
    """It sets no switch, and hands thoughts to the template as the data has them."""

    def thinks_in(self, messages: list[Message]) -> None:
        return None

    def _adapt(
        self, messages: list[Message], tools: Tools, thinks: bool | None
    ) -> tuple[list[Message], Tools]:
        return self._as_text(messages, tools)

    def _carried(self, message: Message) -> Message:
        return message

    def _answer(
        self, prompt: str, before: list[Message], message: Message, tools: Tools, thinks: bool | None
    ) -> str:
        finished = self.jinja.render([*before, message], tools)
        head = prompt
        if not finished.startswith(prompt):
            head = self.jinja.render([*before, REPLY], tools).rpartition(MARK)[0]
        answer = finished[len(os.path.commonprefix([head, finished])) :]  # noqa: RUF071
        if prompt.rstrip().endswith("<think>") and "</think>" not in answer:
            thought, closed, _ = message["content"].rpartition("</think>")
            thought = thought.removeprefix("<think>") if closed else message.get("reasoning_content", "")
            answer = f"{thought.strip()}\n</think>{answer}"
        return answer.removesuffix(self._trailer) + ("" if self._writes_ends else self.end_of_turn)
