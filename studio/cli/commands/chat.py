"""Talk to a model, or to two side by side.

Without --prompt, each line typed is a message. /new starts over, /fix TEXT saves a better last answer,
/pick 1 or /pick 2 saves the better of two, and /quit leaves. Ctrl-C stops an answer.
"""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from studio import jobs
from studio.cli.answers import printable
from studio.config.chat import ChatConfig, SamplingConfig
from studio.errors import StudioError
from studio.events import Event, Monitor, Text
from studio.jobs import feedback
from studio.models.lineage import short_name

if TYPE_CHECKING:
    from studio.jobs.chatting import Chat

_COMMANDS = "/new, /fix TEXT, /pick 1, /pick 2 and /quit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="A run, a checkpoint, a Hub name, a folder or a file."
    )
    parser.add_argument("--prompt", metavar="TEXT", help="Answer this and leave.")
    parser.add_argument("--system", metavar="TEXT", help="The system prompt. Default: the model's own.")
    parser.add_argument(
        "--against", metavar="SOURCE", help="A second model that answers too, such as the base."
    )
    for name, info in SamplingConfig.model_fields.items():
        default = "" if info.default is None else f" Default: {info.default}."
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="N", help=f"{info.description}{default}")
    helps = {name: info.description for name, info in ChatConfig.model_fields.items()}
    parser.add_argument("--device", help=helps["device"])
    parser.add_argument("--base-bits", type=int, choices=(4, 8, 16), help=helps["base_bits"])
    parser.add_argument("--trust-remote-code", action="store_true", help=helps["trust_remote_code"])


def run(args: argparse.Namespace, monitor: Monitor) -> None:
    given = {name: value for name, value in vars(args).items() if value is not None}
    given["sources"] = [args.source, *([args.against] if args.against else [])]
    sampling = SamplingConfig.parse(
        {name: given[name] for name in SamplingConfig.model_fields if name in given}
    )
    config = ChatConfig.parse({name: given[name] for name in ChatConfig.model_fields if name in given})
    if args.prompt is not None and not args.prompt.strip():
        raise StudioError(
            "The prompt is empty.", "Give --prompt some text, or leave it out to type messages."
        )
    with jobs.Chat(config, monitor) as chat:
        monitor.emit(Text(""))  # clears the progress line
        conversation = _Conversation(chat, sampling, args.system)
        if args.prompt is None:
            conversation.hold()
        else:
            conversation.ask(args.prompt, monitor.relay(conversation.show))
            monitor.check()


def _note(text: object) -> None:
    print(text, file=sys.stderr)


@contextmanager
def _on_interrupt(handler: Any) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = handler, signal.default_int_handler  # A request to terminate always leaves.
    previous = {number: signal.signal(number, new) for number, new in zip(numbers, handlers, strict=False)}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


class _Conversation:
    def __init__(self, chat: "Chat", sampling: SamplingConfig, system: str | None) -> None:
        self._chat = chat
        self._sampling = sampling
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)
        self._answers: list[str] = []
        self._saved: dict[feedback.Collection, feedback.FeedbackRow] = {}
        self._side = -1

    def hold(self) -> None:
        typing = sys.stdin.isatty()
        if typing:
            _note(f"Type a message. The commands are {_COMMANDS}.")
        while True:
            try:
                with _on_interrupt(signal.default_int_handler):
                    line = input("> " if typing else "").strip()
            except EOFError:
                return
            if line.lower() in ("/quit", "/exit"):
                return
            try:
                self._obey(line)
            except StudioError as error:
                if not typing:
                    raise
                _note(error)

    def _obey(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        command = command.lower()
        rest = rest.strip()
        prompt = self._messages[:-1]
        if command == "/new":
            self._messages = list(self._opening)
            self._answers = []
        elif command == "/fix":
            if not self._answers:
                raise StudioError("There is no answer to correct yet.")
            self._save(feedback.CORRECTIONS, feedback.correction(prompt, rest), rest)
        elif command == "/pick":
            if len(self._answers) != 2 or rest not in ("1", "2"):
                raise StudioError(
                    "/pick 1 or /pick 2 chooses between two answers.", "Use --against to get two."
                )
            chosen, rejected = self._answers if rest == "1" else reversed(self._answers)
            self._save(feedback.PREFERENCES, feedback.preference(prompt, chosen, rejected), chosen)
        elif line:
            monitor = Monitor(self.show)
            with _on_interrupt(lambda *_: monitor.cancel()):
                self.ask(line, monitor)

    def _save(self, collection: feedback.Collection, row: feedback.FeedbackRow, answer: str) -> None:
        collection.add(row, replacing=self._saved.get(collection))
        self._saved[collection] = row
        self._messages[-1] = {"role": "assistant", "content": answer}
        _note(f"Saved in {collection.path}")

    def ask(self, question: str, monitor: Monitor) -> None:
        messages = [*self._messages, {"role": "user", "content": question}]
        self._side = -1
        answers = self._chat.reply(messages, self._sampling, monitor)
        print(flush=True)
        if any(answer.ending == "length" for answer in answers):
            _note("(Cut off at the length limit.)")
        self._answers = [answer.text.strip() for answer in answers]
        self._saved = {}
        self._messages = [*messages, {"role": "assistant", "content": self._answers[0]}]

    def show(self, event: Event) -> None:
        if not isinstance(event, Text):
            return
        sources = self._chat.config.sources
        if len(sources) > 1 and event.side != self._side:
            gap = "\n\n" if self._side >= 0 else ""
            print(f"{gap}[{event.side + 1}] {printable(short_name(sources[event.side]))}")
        self._side = event.side
        print(printable(event.text), end="", flush=True)
