"""Calls are held in the form of every real chat template, and read back as valid arguments."""

import functools

import jsonschema
import pytest
import torch

from studio.engine.generate.call_grammar import CallGrammar
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from tests import templates
from tests.templates import ARGUMENTS, TOOLS, calling, user

# One of each form of call.
FORMS = [
    "qwen3",
    "llama3_1",
    "mistral_large_4",
    "gptoss",
    "inkling",
    "qwen3_5_nothink",
    "glm5_3",
    "deepseekv4_1_flash",
    "muse_spark",
    "gemma4",
    "lfm2_2_5",
]
BOOKING = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "room": {"type": "string", "enum": ["single", "double"]},
        "nights": {"type": "integer", "minimum": 1, "maximum": 9},
        "guest": {"$ref": "#/$defs/guest"},
    },
    "required": ["room", "guest"],
    "additionalProperties": False,
    "$defs": {
        "guest": {
            "type": "object",
            "properties": {"adult": {"type": "boolean"}},
            "required": ["adult"],
            "additionalProperties": False,
        }
    },
}
FUNCTIONS = [{"name": "book", "parameters": BOOKING, "strict": True}, {"name": "book_all"}]


@functools.cache
def encoder_of(name):
    return Encoder(templates.tokenizer(name), 99)


def allows(constraint, encoder, ids):
    for token in ids:
        if constraint.mask(torch.zeros(len(encoder.tokenizer)))[token].isneginf():
            return False
        constraint.advance(token)
    return True


def spelt(encoder, *arguments):
    prompt = encoder.template.prompt([user("Hello")], TOOLS, False)
    return encoder.continuation(prompt, encoder.template.written(calling(*arguments), TOOLS))


def noise(constraint, encoder, seed):
    """What a model that knows nothing writes, if it is keen to close a string."""
    random = torch.Generator().manual_seed(seed)
    keenness = torch.zeros(len(encoder.tokenizer))
    keenness[[*encoder.tokenizer.get_added_vocab().values(), encoder.tokenizer.encode('"')[0]]] = 3
    ids = []
    while len(ids) < 600:
        ids.append(int(constraint.mask(torch.randn(len(keenness), generator=random) + keenness).argmax()))
        constraint.advance(ids[-1])
        if ids[-1] in encoder.stop_ids:
            return encoder.tokenizer.decode(ids[:-1])
    return None


@pytest.mark.parametrize("name", FORMS)
def test_the_templates_own_calls_are_allowed_and_wrong_ones_are_not(name):
    encoder = encoder_of(name)
    weather = [TOOLS[0]["function"]]
    one = CallGrammar(encoder, weather, several=False)
    assert allows(one.start(""), encoder, spelt(encoder, ARGUMENTS))
    assert allows(one.start(""), encoder, spelt(encoder, {"city": "a < b"}))
    for wrong in ({"days": 3}, {"city": "Oslo", "days": "many"}):
        assert not allows(one.start(""), encoder, spelt(encoder, wrong))
    assert not allows(
        CallGrammar(encoder, FUNCTIONS, several=True).start(""), encoder, spelt(encoder, ARGUMENTS)
    )
    if encoder.replies.calls.between:
        twice = spelt(encoder, ARGUMENTS, ARGUMENTS)
        assert allows(CallGrammar(encoder, weather, several=True).start(""), encoder, twice)
        assert not allows(one.start(""), encoder, twice)


@pytest.mark.parametrize("name", FORMS)
def test_noise_is_held_to_calls_that_can_be_read(name):
    encoder = encoder_of(name)
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    prompt = encoder.template.prompt([user("Hello")], tools, False)
    for function in FUNCTIONS:
        grammar = CallGrammar(encoder, [function], several=False)
        written = next(filter(None, (noise(grammar.start(""), encoder, seed) for seed in range(9))))
        [call] = encoder.replies.read(prompt, written, tools).calls
        assert call.name == function["name"]
        jsonschema.validate(call.arguments, function.get("parameters", {"maxProperties": 0}))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "gemma4"])
def test_a_free_answer_is_held_once_it_opens_a_call(name):
    encoder = encoder_of(name)
    grammar = CallGrammar(encoder, [TOOLS[0]["function"]], several=True)
    talk = encoder.tokenizer.encode("I will look.")
    assert allows(grammar.start_free(""), encoder, talk + encoder.stop_ids[:1])
    assert allows(grammar.start_free(""), encoder, talk + spelt(encoder, ARGUMENTS))
    assert not allows(grammar.start_free(""), encoder, talk + spelt(encoder, {"days": 3}))


@pytest.mark.parametrize(
    ("name", "described"),
    [("qwen3", {"type": "array", "uniqueItems": True}), ("glm4_7", {"type": "string", "pattern": "^a+$"})],
)
def test_what_cannot_be_held_is_refused_only_for_a_strict_tool(name, described):
    encoder = encoder_of(name)
    function = {"name": "f", "parameters": {"properties": {"x": described}}}
    assert not CallGrammar(encoder, [function], several=False).start("").failure
    with pytest.raises(StudioError, match=r'this schema: Unimplemented keys: \["uniqueItems|pattern'):
        CallGrammar(encoder, [function | {"strict": True}], several=False).start("")


def test_a_tool_that_would_crash_llguidance_is_refused():
    function = {"name": "f", "parameters": {"properties": {f"p{n}": {"const": 1} for n in range(6000)}}}
    with pytest.raises(StudioError, match="too deep"):
        CallGrammar(encoder_of("glm4_7"), [function], several=False).start("")


def test_a_call_with_other_spacing_is_kept_out_of_the_stream():
    replies = encoder_of("qwen3").replies
    written = 'So.<tool_call>{"name":  "weather", "arguments": {}}</tool_call>'
    assert replies.read("", written, TOOLS).calls
    assert {replies.read("", written[:end], TOOLS, finished=False).text for end in range(3, 60)} == {"So."}
