"""A tokenizer as GGUF metadata, and back. The way back follows what llama.cpp does with the same keys."""

import json
import re
from typing import NamedTuple, TypedDict

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from studio.engine.gguf.writer import Metadata
from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import adds_bos
from studio.errors import StudioError

# Text on which the known ways of splitting differ.
PROBE = (
    "It's 1234567 o'clock, I'M sure; they'll pay $3.50 for 2024-01-02.   Three spaces,  7 tabs\t\tand\r\n\n"
    "def camelCase(x):\n    return x//2  # café/naïve\n\n/path\n你好，世界 こんにちは 🙂👍🏽 Привет! नमस्ते"
)
_KEY = "tokenizer.ggml."
# GGUF names each kind of tokenizer after a model that has it.
_SENTENCEPIECE = "llama"
_BYTE_LEVEL = "gpt2"
_SPACED_BPE = "gemma4"  # SentencePiece's spaces and bytes, with a list of merges
_SPECIAL_TOKEN_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
_SPACE = "▁"
_ENDING = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+"


def _words(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|\p{{N}}{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*{_ENDING}"


def _cased_words(digits: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}{_SIGNS}[\r\n/]*{_ENDING}"


class _Bpe(TypedDict, total=False):
    """The "model" section of a tokenizer.json."""

    type: str
    merges: list[list[str]]
    byte_fallback: bool
    ignore_merges: bool


class _Splitter(NamedTuple):
    """How a byte-level tokenizer splits text into words."""

    pattern: str | None
    then_gpt2: bool = False  # GPT-2's own pattern splits the words further.
    ignore_merges: bool = False  # A word that is in the vocabulary stays whole.
    adds_bos: bool = False  # where the file doesn't say

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        first = [pre_tokenizers.Split(Regex(self.pattern), "isolated")] if self.pattern else []
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.then_gpt2)
        return pre_tokenizers.Sequence([*first, to_bytes])


# By llama.cpp's names.
SPLITTERS = {
    "gpt-2": _Splitter(None, then_gpt2=True),
    "smollm": _Splitter(r"\p{N}", then_gpt2=True),
    "qwen2": _Splitter(_words("")),
    "qwen35": _Splitter(_words("", r"\p{L}\p{M}")),
    "llama-bpe": _Splitter(_words("{1,3}"), ignore_merges=True, adds_bos=True),
    "dbrx": _Splitter(_words("{1,3}")),
    "lfm2": _Splitter(_words("{1,3}"), ignore_merges=True, adds_bos=True),
    "smaug-bpe": _Splitter(_words("{1,3}")),
    "tekken": _Splitter(_cased_words("", ""), ignore_merges=True, adds_bos=True),
    "gpt-4o": _Splitter(_cased_words("{1,3}", f"{_SUFFIX}?")),
}
# llama.cpp drops the spaces after special tokens when, and only when, the model's name matches this.
_STRIPPING_NAME = re.compile(r"phi-?3", re.IGNORECASE)
_NEVER_STRIPPED = ("<unk>", "<s>", "<|endoftext|>")
# Gemma 4's marks of thoughts and tool calls. Programs look for them in the text, where a control token never shows.
_PRINTED = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


def _unknown() -> StudioError:
    cause = (
        "GGUF is unavailable for this model: llama.cpp has no match for the way its tokenizer splits text."
    )
    return StudioError(cause, "Export it as safetensors.", field="format")


def describe(encoder: Encoder, size: int, name: str, *, chat: bool, usual: str | None) -> Metadata:
    """The metadata for `size` embeddings. `chat` says that the model was trained on conversations.

    `usual` is llama.cpp's name for the family's tokenizer. It is written only if this one behaves like it.
    """
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not backend:
        raise _unknown()
    model: _Bpe = json.loads(backend.to_str())["model"]
    if model.get("type") != "BPE":
        raise _unknown()
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(size)]
    added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index < size}
    for index, token in added.items():
        if (token.special and token.content not in _PRINTED) or index in encoder.stop_ids:
            types[index] = TokenType.CONTROL
        elif _SPACE not in token.content:  # Runs of spaces are reached by merges, not by matching.
            types[index] = TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in model["merges"]]
    if model.get("byte_fallback"):
        values = _sentencepiece(encoder, model, tokens, types, chat)
        if usual == _SPACED_BPE and not values["add_space_prefix"]:
            values |= {"model": _SPACED_BPE, "pre": _SPACED_BPE, "merges": merges}
    else:
        values = {"model": _BYTE_LEVEL, "pre": _splitter_name(backend, model, usual), "merges": merges}
    prompt = encoder.prompt_ids([{"role": "user", "content": "Hello"}])
    other_stops = [index for index in encoder.stop_ids if index != tokenizer.eos_token_id]
    values |= {
        "tokens": tokens,
        "token_type": [int(kind) for kind in types],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "eos_token_ids": encoder.stop_ids,
        "unknown_token_id": tokenizer.unk_token_id,
        "padding_token_id": tokenizer.pad_token_id,
        # A BOS that the template doesn't write was never seen before a conversation.
        "add_bos_token": adds_bos(tokenizer) and (not chat or prompt[0] == tokenizer.bos_token_id),
        "add_eos_token": False,
    }
    if values["model"] == _SPACED_BPE:
        # llama.cpp adds one whatever the file says. Ollama's prompt has one, and it would add a second.
        values["add_bos_token"] = False
    values.update(zip(("eot_token_id", "eom_token_id"), other_stops, strict=False))
    name = _STRIPPING_NAME.sub("phi 3", name)
    if any(token.rstrip for token in added.values()) and {"</s>", *_NEVER_STRIPPED} <= set(tokens):
        name += " (phi3)"
    usable = {key: value for key, value in values.items() if not key.endswith("_id") or (value or 0) < size}
    named = {"general.name": name, "tokenizer.chat_template": tokenizer.get_chat_template()}
    return named | {_KEY + key: value for key, value in usable.items()}


def _splitter_name(backend: Tokenizer, model: _Bpe, usual: str | None) -> str:
    """Found by what the tokenizer does, so that a retrained or renamed one is recognised too."""
    found = backend.pre_tokenizer.pre_tokenize_str(PROBE) if backend.pre_tokenizer else None
    names = [
        name
        for name, splitter in SPLITTERS.items()
        if splitter.pre_tokenizer().pre_tokenize_str(PROBE) == found
    ]
    if not names:
        raise _unknown()
    if usual in names:
        return usual
    return min(names, key=lambda name: SPLITTERS[name].ignore_merges != bool(model.get("ignore_merges")))


def _sentencepiece(
    encoder: Encoder, model: _Bpe, tokens: list[str], types: list[TokenType], chat: bool
) -> Metadata:
    """llama.cpp merges the neighbours whose union scores highest, so a score is minus the first merge's rank."""
    tokenizer = encoder.tokenizer
    merges = model["merges"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for index, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            types[index] = TokenType.BYTE
        elif token == tokenizer.unk_token and index not in encoder.stop_ids:
            types[index] = TokenType.UNKNOWN
    # llama.cpp puts a space both at the start and after each special token, or at neither. Some
    # tokenizers do only the first; then the place that the training text had decides.
    lead = tokenizer.eos_token if chat else ""
    spaced = _SPACE in "".join(tokenizer.tokenize(f"{lead}a")).removeprefix(lead)
    if chat and not encoder.special.match(encoder.template.prompt([{"role": "user", "content": "a"}])):
        spaced = _SPACE in "".join(tokenizer.tokenize("a"))
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": _SENTENCEPIECE, "pre": "default", "scores": scores, "add_space_prefix": spaced}


def rebuild(metadata: Metadata) -> PreTrainedTokenizerFast | None:
    """The tokenizer that llama.cpp would use, or None for a kind that `describe` never writes."""
    values = {key.removeprefix(_KEY): value for key, value in metadata.items() if key.startswith(_KEY)}
    tokens = values.get("tokens", [])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    special = {role: tokens[values[key]] for role, key in _SPECIAL_TOKEN_KEYS.items() if key in values}
    if values.get("model") in (_SENTENCEPIECE, _SPACED_BPE):
        backend = _rebuild_sentencepiece(vocabulary, values, special.get("unk_token"))
        bos_by_default = True
    elif values.get("model") == _BYTE_LEVEL and values.get("pre") in SPLITTERS:
        splitter = SPLITTERS[values["pre"]]
        backend = _rebuild_byte_level(vocabulary, values, splitter)
        bos_by_default = splitter.adds_bos
    else:
        return None
    strips = bool(_STRIPPING_NAME.search(metadata.get("general.name", "")))
    backend.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
                rstrip=strips and token not in _NEVER_STRIPPED,
            )
            for token, kind in zip(tokens, values.get("token_type", []), strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]
    )
    bos = special.get("bos_token")
    if bos and (values.get("add_bos_token", bos_by_default) or values["model"] == _SPACED_BPE):
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, vocabulary[bos])]
        )
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def _rebuild_byte_level(vocabulary: dict[str, int], values: Metadata, splitter: _Splitter) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in values.get("merges", [])]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitter.ignore_merges))
    backend.pre_tokenizer = splitter.pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    return backend


def _rebuild_sentencepiece(vocabulary: dict[str, int], values: Metadata, unknown: str | None) -> Tokenizer:
    if values["model"] == _SPACED_BPE:
        merges = [tuple(merge.split(" ")) for merge in values["merges"] if merge.count(" ") == 1]
        merges = [pair for pair in merges if vocabulary.keys() >= set(pair)]
    else:
        scores = values["scores"]
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(values["tokens"], key=lambda token: -scores[vocabulary[token]])
            for cut in range(1, len(token))
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        ]
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if values.get("add_space_prefix", values["model"] == _SENTENCEPIECE):
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(normalizing)
    if values["model"] == _SPACED_BPE:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    backend.decoder = decoders.Sequence(decoding)
    return backend
