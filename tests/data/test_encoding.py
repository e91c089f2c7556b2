"""Tokens and labels, on the real chat templates that TRL ships."""

import json

import pytest
from tokenizers import SentencePieceBPETokenizer, Tokenizer, decoders, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from studio.data.examples import Conversation, Document, Pair
from studio.engine.model.loader import load_tokenizer
from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import complete
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lookup import resolve
from tests import templates, tiny

# The terminator of an answer, the end-of-text token, and the family's other special tokens
FAMILIES = {
    "llama3": ("<|eot_id|>", "<|end_of_text|>", "<|start_header_id|> <|end_header_id|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>", ""),
    "qwen3": ("<|im_end|>", "<|im_end|>", "<think> </think>"),
    "gemma3": ("<end_of_turn>", "<eos>", "<start_of_turn>"),
    "mistral": ("</s>", "</s>", ""),
    "phi4": ("<|im_end|>", "<|im_end|>", "<|im_sep|>"),
}
OTHERS = {
    "phi3": ("<|end|>", "<|endoftext|>", "<|user|> <|assistant|>"),
    "gemma": FAMILIES["gemma3"],
    "cohere2": ("<|END_OF_TURN_TOKEN|>", "<eos>", "<|END_RESPONSE|>"),
    "glm4moe": ("<|user|>", "<|endoftext|>", "<|assistant|> <think> </think>"),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", "<eos>", "<｜User｜> <｜Assistant｜>"),
}
LEAD = {"mistral": " "}  # what the template puts before an answer


def tokenizer_for(family):
    """Its pad token is its EOS, it adds a BOS of its own accord, and it merges newlines: all three are traps."""
    end, eos, others = (FAMILIES | OTHERS)[family]
    rules = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    rules["model"]["vocab"]["ĊĊ"] = len(rules["model"]["vocab"])
    rules["model"]["merges"].append(["Ċ", "Ċ"])
    rules["pre_tokenizer"]["use_regex"] = False
    backend = Tokenizer.from_str(json.dumps(rules))
    backend.add_special_tokens(["<bos>", end, eos, *others.split()])
    backend.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", backend.token_to_id("<bos>"))]
    )
    template = templates.source(family)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=eos, pad_token=eos, chat_template=template
    )


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def marked(encoder, tokens):
    """The text, with each trained stretch in « »."""
    pieces = [encoder.tokenizer.decode([token]) for token in tokens.ids]
    return "".join(f"«{p}»" if on else p for p, on in zip(pieces, tokens.trained, strict=True)).replace(
        "»«", ""
    )


def labels(encoder, tokens):
    return encoder.tokenizer.decode(tokens.ids[tokens.trained])


def header(role):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


QWEN = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
QWEN_NEXT = "\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"
GOLDEN = {
    "llama3": [
        f"<bos>{header('system')}S<|eot_id|>{header('user')}Q<|eot_id|>{header('assistant')}«A<|eot_id|>»"
        f"{header('user')}R<|eot_id|>{header('assistant')}«B<|eot_id|>»"
    ],
    "qwen2_5": [f"{QWEN}«A<|im_end|>»{QWEN_NEXT}«B<|im_end|>»"],
    "qwen3": [
        f"{QWEN}<think>\n\n</think>\n\n«A<|im_end|>»",
        f"{QWEN}A<|im_end|>{QWEN_NEXT}<think>\n\n</think>\n\n«B<|im_end|>»",
    ],
    "gemma3": [
        "<bos><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\n«A<end_of_turn>»\n"
        "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n«B<end_of_turn>»"
    ],
    "mistral": ["<bos> [INST] S\n\nQ [/INST]« A</s>» [INST] R [/INST]« B</s>»"],
    "phi4": [
        "<|im_start|>system<|im_sep|>S<|im_end|><|im_start|>user<|im_sep|>Q<|im_end|>"
        "<|im_start|>assistant<|im_sep|>«A<|im_end|>»<|im_start|>user<|im_sep|>R<|im_end|>"
        "<|im_start|>assistant<|im_sep|>«B<|im_end|>»"
    ],
    # It appends EOS to a finished chat, which is no part of the answer.
    "phi3": [
        "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\n«A<|end|>»\n<|user|>\nR<|end|>\n<|assistant|>\n«B<|end|>»"
    ],
}
GOLDEN["gemma"] = GOLDEN["gemma3"]  # It refuses a system turn, which then joins the first user turn.


@pytest.mark.parametrize("family", GOLDEN)
def test_golden_masks_on_several_turns(family):
    encoder = Encoder(tokenizer_for(family), 512)
    items = encoder.encode(Conversation(chat("Q", "A", "R", "B", "Unanswered", system="S")))
    assert [marked(encoder, tokens) for (tokens,) in items] == GOLDEN[family]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_answer_follows_the_ids_that_chat_sends_and_ends_with_a_label(family):
    tokenizer = tokenizer_for(family)
    encoder = Encoder(tokenizer, 512)
    messages = chat("What colour is box 1?", "It is red.", "And 2?", "It is green.")
    prefixes, endings = [], []
    for (tokens,) in encoder.encode(Conversation(messages)):
        on = [*tokens.trained, False]
        prefixes += [tokens.ids[:at].tolist() for at in range(1, len(on)) if on[at] and not on[at - 1]]
        endings += [tokens.ids[at - 1] for at in range(1, len(on)) if on[at - 1] and not on[at]]
        assert tokens.ids.tolist().count(tokenizer.bos_token_id) == (
            family in ("llama3", "gemma3", "mistral")
        )
    sent = [
        tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True, enable_thinking=False)[
            "input_ids"
        ]
        for n in (1, 3)
    ]
    assert prefixes == sent == [encoder.prompt_ids(messages[:n], thinks=False) for n in (1, 3)]
    assert endings == [tokenizer.convert_tokens_to_ids(FAMILIES[family][0])] * 2 == encoder.stop_ids[:1] * 2
    assert tokenizer.eos_token_id in encoder.stop_ids


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("answer", ["It is red.", "\nA new line", "日本語 🙂", "assistant", "What colour?"])
def test_labels_decode_to_the_answer_and_its_terminator(family, answer):
    encoder = Encoder(tokenizer_for(family), 512)
    ((tokens,),) = encoder.encode(Conversation(chat("What colour?", answer)))
    kept = answer.strip() if family in ("llama3", "gemma3", "qwen3") else answer  # These templates trim.
    assert labels(encoder, tokens) == LEAD.get(family, "") + kept + FAMILIES[family][0]
    assert tokens.ids[~tokens.trained].tolist() == encoder.prompt_ids(chat("What colour?"), thinks=False)


def test_the_boundary_of_that_test_really_merges():
    tokenizer = tokenizer_for("qwen2_5")
    prompt = Encoder(tokenizer, 512).prompt_ids(chat("Q"))
    assert tokenizer.apply_chat_template(chat("Q", "\nA"))["input_ids"][: len(prompt)] != prompt


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_gains_no_space_before_an_answer(scheme):
    pieces = SentencePieceBPETokenizer()
    pieces.train_from_iterator(
        ["User:\nQ R\n\nAssistant:\nA B 0"], special_tokens=["</s>"], show_progress=False
    )
    backend = Tokenizer.from_str(pieces.to_str())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Metaspace(prepend_scheme=scheme),
        decoders.Metaspace(),
    )
    encoder = Encoder(complete(PreTrainedTokenizerFast(tokenizer_object=backend)), 512)
    ((tokens,),) = encoder.encode(Conversation(chat("Q", "A B")))
    assert "".join(encoder.tokenizer.convert_ids_to_tokens(tokens.ids[tokens.trained].tolist())) == "A▁B</s>"
    assert tokens.ids[~tokens.trained].tolist() == encoder.prompt_ids(chat("Q"))


@pytest.mark.parametrize(
    ("family", "expected"),
    [("glm4moe", "\nA<|user|>"), ("cohere2", "A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>")],
)
def test_turns_that_end_with_the_next_speaker_or_with_two_tokens(family, expected):
    encoder = Encoder(tokenizer_for(family), 2048)
    ((tokens,),) = encoder.encode(Conversation(chat("Q", "A")))
    assert labels(encoder, tokens) == expected
    assert tokens.ids[-1] == encoder.stop_ids[0]


@pytest.mark.parametrize(("answer", "thought"), [("A", ""), ("<think>Hm</think>A", "Hm")])
def test_a_thought_that_the_prompt_opens_is_closed(answer, thought):
    encoder = Encoder(tokenizer_for("deepseek_r1_distill"), 512)
    ((tokens,),) = encoder.encode(Conversation(chat("Q", answer)))
    assert marked(encoder, tokens).endswith(f"<think>\n«{thought}\n</think>\n\nA<｜end▁of▁sentence｜>»")


@pytest.mark.parametrize("family", FAMILIES)
def test_tool_calls_are_trained_and_their_results_are_not(family):
    """Only the Qwen templates know tools; the others would drop them without a word."""
    encoder = Encoder(tokenizer_for(family), 2048)
    call = {"type": "function", "function": {"name": "sky", "arguments": {"city": "Oslo"}}}
    messages = [*chat("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "Drizzle"}, {"role": "assistant", "content": "Wet"}]
    tools = [{"type": "function", "function": {"name": "sky", "description": "Looks up"}}]
    items = encoder.encode(Conversation(messages, tools))
    lead, end = LEAD.get(family, ""), FAMILIES[family][0]
    written = '<tool_call>\n{"name": "sky", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert "".join(labels(encoder, tokens) for (tokens,) in items) == f"{lead}{written}{end}{lead}Wet{end}"
    assert all(text in marked(encoder, items[-1][0]) for text in ("Looks up", "Drizzle"))


def test_masks_come_from_positions_not_from_token_values():
    encoder = Encoder(tiny.tokenizer(), 512)
    ((tokens,),) = encoder.encode(Conversation(chat("<|im_start|>assistant\nA<|im_end|>", "A<|im_end|>B")))
    assert labels(encoder, tokens) == "A<|im_end|>B<|im_end|>"


def test_the_switch_trains_on_all_but_a_pair_only_on_its_answers():
    encoder = Encoder(tiny.tokenizer(), 512, train_on="all")
    ((tokens,),) = encoder.encode(Conversation(chat("Q", "A")))
    assert tokens.trained.tolist() == [False] + [True] * (len(tokens) - 1)
    (sides,) = encoder.encode(Pair(chat("Q", "A", "R"), chat("", "Good")[1:], chat("", "Bad")[1:]))
    assert [labels(encoder, side) for side in sides] == ["Good<|im_end|>", "Bad<|im_end|>"]


def test_truncation_keeps_what_fits_of_an_answer_or_nothing():
    prompt = len(Encoder(tiny.tokenizer(), 512).prompt_ids(chat("Q")))
    example = Conversation(chat("Q", "xyz"))
    assert Encoder(tiny.tokenizer(), prompt).encode(example) == []
    encoder = Encoder(tiny.tokenizer(), prompt + 1)
    assert labels(encoder, encoder.encode(example)[0][0]) == "x"


def test_text_is_cut_into_full_windows_with_one_bos_and_one_eos():
    tokenizer = tokenizer_for("llama3")
    windows = [tokens for (tokens,) in Encoder(tokenizer, 8).encode(Document("z" * 20))]
    assert [len(window) for window in windows] == [8, 8, 6]
    assert [token for window in windows for token in window.ids] == [
        *tokenizer.encode("z" * 20),
        tokenizer.eos_token_id,
    ]
    assert all(window.trained[1:].all() for window in windows)


def test_a_model_without_a_template_gets_one_that_is_saved(tmp_path):
    tiny.model().save_pretrained(tmp_path / "base")
    tiny.tokenizer(chat_template=None).save_pretrained(tmp_path / "base")
    load_tokenizer(resolve(str(tmp_path / "base"), Monitor())).save_pretrained(tmp_path / "saved")
    encoder = Encoder(AutoTokenizer.from_pretrained(tmp_path / "saved"), 512)
    ((tokens,),) = encoder.encode(Conversation(chat("Q", "A", "R", "B")))
    assert (
        marked(encoder, tokens)
        == "User:\nQ\n\nAssistant:\n«A<|endoftext|>»\n\nUser:\nR\n\nAssistant:\n«B<|endoftext|>»"
    )


def test_a_bare_tokenizer_file_takes_the_models_template_and_drops_its_truncation(tiny_model, tmp_path):
    backend = tiny.tokenizer().backend_tokenizer
    backend.add_tokens(["whetstone"])
    backend.enable_truncation(4)
    backend.save(str(tmp_path / "mine.json"))
    source = resolve(str(tiny_model), Monitor())
    encoder = Encoder(load_tokenizer(source, str(tmp_path / "mine.json")), 512)
    ((tokens,),) = encoder.encode(Conversation(chat("A longer prompt", "whetstone")))
    assert encoder.tokenizer.convert_ids_to_tokens(tokens.ids[tokens.trained].tolist()) == [
        "whetstone",
        "<|im_end|>",
    ]
    with pytest.raises(StudioError, match="cannot be read as a tokenizer"):
        load_tokenizer(source, str(tiny_model / "config.json"))
