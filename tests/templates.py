"""The real chat templates in TRL's wheel, each with a small tokenizer that has its special tokens."""

import functools
import importlib.util
import json
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from studio.engine.text.encoder import Encoder
from tests import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# Those named *_training are TRL's own rewrites, which no model is published with.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|\[/?(?:INST|THINK|TOOL_CALLS|ARGS|TOOL_RESULTS)\]"
    r"|<(?:start|end)_of_\w+>|</assistant>|</s>"
)
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")


@functools.cache
def _rules():
    """It merges two newlines, as real tokenizers do."""
    rules = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    rules["model"]["vocab"]["ĊĊ"] = len(rules["model"]["vocab"])
    rules["model"]["merges"].append(["Ċ", "Ċ"])
    return json.dumps(rules)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name=None, template=None):
    template = template or source(name)
    backend = Tokenizer.from_str(_rules())
    backend.add_special_tokens(["<bos>", "<eos>", *sorted(set(_SPECIAL.findall(template)))])
    backend.add_tokens(
        [AddedToken(tag, normalized=False) for tag in sorted(set(_ORDINARY.findall(template)))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def served(tokenizer, name, messages, tools, thinks):
    """The ids that a server sends, by transformers alone."""
    switch = {"enable_thinking": thinks}
    if name.startswith("mistral_medium"):
        switch = {"reasoning_effort": "high" if thinks else "none"}
    messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, **switch)[
        "input_ids"
    ]


def parrot(folder, name, message):
    """Saves a model that answers anything with `message`, written as the template has it, in one token."""
    words = tokenizer(name)
    encoder = Encoder(words, 99)
    text = encoder.template.written(message, TOOLS, "reasoning_content" in message)
    stop = next(id for id in encoder.stop_ids if text.endswith(words.decode(id)))
    said = text.removesuffix(words.decode(stop))
    words.add_tokens([AddedToken(said, normalized=False)])
    token = words.convert_tokens_to_ids(said)
    model = tiny.model(
        vocab_size=len(words), num_hidden_layers=1, max_position_embeddings=4096, tie_word_embeddings=False
    )
    inputs, outputs = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    for weight in model.parameters():
        weight.data.fill_(weight.dim() == 1)
    inputs[:, 0] = 1
    inputs[token] = inputs[token].roll(1)
    outputs[token, 0] = outputs[stop, 1] = 9
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


_PROPERTIES = {
    "city": {"type": "string", "description": "Where, as <name> & land"},
    "days": {"type": "integer", "description": "How far ahead"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Rain, or: sun", "parameters": _PARAMETERS},
    }
]
ARGUMENTS = {"city": "Tromsø, north", "days": 3}


def user(text):
    return {"role": "user", "content": text}


def answer(text, thought=""):
    return {"role": "assistant", "content": text} | ({"reasoning_content": thought} if thought else {})


def calling(*arguments, thought="", text=""):
    calls = [
        {"id": f"abcde000{n}", "type": "function", "function": {"name": "weather", "arguments": one}}
        for n, one in enumerate(arguments)
    ]
    return answer(text, thought) | {"tool_calls": calls}


def result(text, number=0):
    return {"role": "tool", "tool_call_id": f"abcde000{number}", "name": "weather", "content": text}
