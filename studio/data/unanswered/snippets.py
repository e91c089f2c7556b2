"""Short programs that ask an export as it was trained. A user's text is only ever a Python literal in them."""

from studio.config.serve import KEY_VARIABLE
from studio.data.columns import pieces
from studio.models.trained import Provenance

OLLAMA_HOST = "127.0.0.1"  # For "localhost", Windows tries IPv6 first, and is slow to give that up.
OLLAMA_PORT = 11434
_OLLAMA = """\
import urllib.request


def answer({argument}):
    messages = {messages}
    body = {{"model": {name!r}, "messages": messages, "stream": False}}
    address = {address!r}
    with urllib.request.urlopen(address, json.dumps(body).encode()) as response:
        reply = json.load(response)["message"]["content"]
"""
_OPENAI = """\
from openai import OpenAI

client = OpenAI(base_url={url!r}, api_key={key})


def answer({argument}):
    messages = {messages}
    completion = client.chat.completions.create(
        model={name!r}, messages=messages
    )
    reply = completion.choices[0].message.content
"""
_TRANSFORMERS = """
tokenizer = AutoTokenizer.from_pretrained(folder)


def answer({argument}):
    messages = {messages}
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"{thinking}
    )
    output = model.generate(**inputs, {decoding})
    new = output[0, inputs["input_ids"].shape[1] :]
    reply = tokenizer.decode(new, skip_special_tokens=True)
"""
_MERGED = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = {folder!r}
model = AutoModelForCausalLM.from_pretrained(folder)"""
_ADAPTER = """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

folder = {folder!r}
model = AutoPeftModelForCausalLM.from_pretrained(folder)"""
# AutoPeftModelForCausalLM would load the text-only class, on which the adapter's names match nothing.
_MULTIMODAL_ADAPTER = """\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

folder = {folder!r}
base = PeftConfig.from_pretrained(folder).base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), folder)"""
_EXAMPLE = "Your text here"


def for_ollama(model: Provenance, name: str, server: str = f"http://{OLLAMA_HOST}:{OLLAMA_PORT}") -> str:
    """The Modelfile has the system prompt and the temperature."""
    question = _Question(model)
    program = _OLLAMA.format(
        argument=question.argument, messages=question.messages(None), name=name, address=f"{server}/api/chat"
    )
    return f"import json\n{program}{question.ending(_is_json(model))}"


def for_openai(model: Provenance, name: str, url: str, *, has_key: bool) -> str:
    """The server has the system prompt and the temperature. A key is read from the environment, and not shown."""
    question = _Question(model)
    key = f'os.environ["{KEY_VARIABLE}"]' if has_key else '"none"'
    program = _OPENAI.format(
        url=url, key=key, argument=question.argument, messages=question.messages(None), name=name
    )
    imports = "import json\n" * _is_json(model) + "import os\n" * has_key
    return imports + "\n" * bool(imports) + program + question.ending(_is_json(model))


def for_transformers(model: Provenance, folder: str, *, adapter: bool, multimodal: bool) -> str:
    question = _Question(model)
    loading = (_MULTIMODAL_ADAPTER if multimodal else _ADAPTER) if adapter else _MERGED
    greedy = ", do_sample=False, repetition_penalty=1.0" if model.is_greedy else ""
    asking = _TRANSFORMERS.format(
        argument=question.argument,
        messages=question.messages(model.system_prompt),
        thinking="" if model.thinks is None else f", enable_thinking={model.thinks}",
        decoding=f"max_new_tokens={4096 if model.thinks else 512}{greedy}",
    )
    parses = _is_json(model) and not model.thinks  # Here, a thought stays in the reply.
    return "import json\n\n" * parses + loading.format(folder=folder) + asking + question.ending(parses)


def _is_json(model: Provenance) -> bool:
    return bool(model.task and model.task.kind == "json" and not model.task.style.opening)


class _Question:
    """The user's turn as an expression: of `text`, or of a `row` if the prompt was made of several columns."""

    def __init__(self, model: Provenance) -> None:
        columns = model.task.columns if model.task else {}
        choices = [columns[part] for part in ("prompt", "input") if part in columns]
        self._parts = (
            [pieces(choice, ()) for choice in choices] if "prompt" in columns else [["", "text", ""]]
        )
        self._fields = list(dict.fromkeys(field for part in self._parts for field in part[1::2]))
        self.argument = "text" if len(self._fields) == 1 else "row"

    def messages(self, system: str | None) -> str:
        asked = f'{{"role": "user", "content": {self._content()}}}'
        if not system:
            return f"[{asked}]"
        return f'[\n        {{"role": "system", "content": {system!r}}},\n        {asked},\n    ]'

    def ending(self, parses: bool) -> str:
        example = _EXAMPLE if self.argument == "text" else dict.fromkeys(self._fields, _EXAMPLE)
        return f"    return {'json.loads(reply)' if parses else 'reply.strip()'}\n\n\nprint(answer({example!r}))\n"

    def _content(self) -> str:
        sums = [self._sum(part) for part in self._parts]
        return sums[0] if len(sums) == 1 else f'"\\n\\n".join(filter(None, [{", ".join(sums)}]))'

    def _sum(self, part: list[str]) -> str:
        terms = [self._cell(piece) if at % 2 else repr(piece) for at, piece in enumerate(part) if piece]
        return " + ".join(terms)

    def _cell(self, field: str) -> str:
        return "text" if self.argument == "text" else f"row[{field!r}]"
