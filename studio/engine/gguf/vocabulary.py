"""A tokenizer as GGUF metadata, and back. The way back follows what llama.cpp does with the same keys."""

import json
import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import adds_bos
from studio.errors import StudioError

# Text on which the known ways of splitting differ.
PROBE = (
    "It's 1234567 o'clock, I'M sure; they'll pay $3.50 for 2024-01-02.   Three spaces,  7 tabs\t\tand\r\n\n"
    "def camelCase(x):\n    return x//2  # café/naïve\n\n/path\n你好，世界 こんにちは 🙂👍🏽 Привет!"
)
_KEY = "tokenizer.ggml."
_SPACE = "▁"
_ENDING = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+"


def _words(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{digits}{_SIGNS}[\r\n]*{_ENDING}"


def _cased_words(digits: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}{_SIGNS}[\r\n/]*{_ENDING}"


# llama.cpp's name -> (a first split, whether GPT-2's follows, whether a word in the vocabulary stays whole)
SPLITTERS = {
    "gpt-2": (None, True, False),
    "smollm": (r"\p{N}", True, False),
    "qwen2": (_words(""), False, False),
    "llama-bpe": (_words("{1,3}"), False, True),
    "dbrx": (_words("{1,3}"), False, False),
    "tekken": (_cased_words("", ""), False, True),
    "gpt-4o": (_cased_words("{1,3}", f"{_SUFFIX}?"), False, False),
}
# llama.cpp drops the spaces after special tokens when, and only when, the model's name matches this.
_STRIPPING_NAME = re.compile(r"phi-?3", re.IGNORECASE)
_NEVER_STRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def _splitter(name: str) -> Any:
    pattern, gpt2, _ = SPLITTERS[name]
    first = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    return pre_tokenizers.Sequence([*first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=gpt2)])


def _unknown() -> StudioError:
    cause = (
        "GGUF is unavailable for this model: llama.cpp has no match for the way its tokenizer splits text."
    )
    return StudioError(cause, "Export it as safetensors.", field="format")


def describe(encoder: Encoder, size: int, name: str, *, chat: bool) -> dict[str, Any]:
    """The metadata for `size` embeddings. `chat` says that the model was trained on conversations."""
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise _unknown()
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(size)]
    added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index < size}
    for index, token in added.items():
        if token.special or index in encoder.stop_ids:
            types[index] = TokenType.CONTROL
        elif _SPACE not in token.content:  # Runs of spaces are reached by merges, not by matching.
            types[index] = TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        values = _sentencepiece(encoder, model, tokens, types, chat)
    else:
        merges = [" ".join(pair) for pair in model["merges"]]
        values = {"model": "gpt2", "pre": _splitter_name(backend, model), "merges": merges}
    prompt = encoder.prompt_ids([{"role": "user", "content": "Hello"}])
    others = [index for index in encoder.stop_ids if index != tokenizer.eos_token_id]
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
    } | dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    name = _STRIPPING_NAME.sub("phi 3", name)
    if any(token.rstrip for token in added.values()) and {"</s>", *_NEVER_STRIPPED} <= set(tokens):
        name += " (phi3)"
    usable = {key: value for key, value in values.items() if not key.endswith("_id") or (value or 0) < size}
    named = {"general.name": name, "tokenizer.chat_template": tokenizer.get_chat_template()}
    return named | {_KEY + key: value for key, value in usable.items()}


def _splitter_name(backend: Any, model: Mapping[str, Any]) -> str:
    """Found by what the tokenizer does, so that a retrained or renamed one is recognised too."""
    found = backend.pre_tokenizer.pre_tokenize_str(PROBE) if backend.pre_tokenizer else None
    names = [name for name in SPLITTERS if _splitter(name).pre_tokenize_str(PROBE) == found]
    if not names:
        raise _unknown()
    return min(names, key=lambda name: SPLITTERS[name][2] != bool(model.get("ignore_merges")))


def _sentencepiece(
    encoder: Encoder, model: Mapping[str, Any], tokens: list[str], types: list[TokenType], chat: bool
) -> dict[str, Any]:
    """llama.cpp joins the neighbours whose union scores highest, so a score is minus the first merge's rank."""
    tokenizer, merges = encoder.tokenizer, model["merges"]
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
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}


def rebuild(metadata: Mapping[str, Any]) -> Any:
    """The tokenizer that llama.cpp would use, or None for a kind that `describe` never writes."""
    values = {key.removeprefix(_KEY): value for key, value in metadata.items() if key.startswith(_KEY)}
    tokens, sentencepiece = values.get("tokens", []), values.get("model") == "llama"
    vocabulary = {token: index for index, token in enumerate(tokens)}
    keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    named = {
        f"{k}_token": tokens[values[f"{v}_token_id"]] for k, v in keys.items() if f"{v}_token_id" in values
    }
    if sentencepiece:
        backend = _rebuild_sentencepiece(vocabulary, values, named.get("unk_token"))
    elif values.get("model") == "gpt2" and values.get("pre") in SPLITTERS:
        merges = [tuple(merge.split(" ")) for merge in values.get("merges", [])]
        backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=SPLITTERS[values["pre"]][2]))
        backend.pre_tokenizer, backend.decoder = _splitter(values["pre"]), decoders.ByteLevel()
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
    by_default = sentencepiece or values["pre"] in ("llama-bpe", "tekken")
    if values.get("add_bos_token", by_default) and (bos := named.get("bos_token")):
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, vocabulary[bos])]
        )
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def _rebuild_sentencepiece(vocabulary: dict[str, int], values: Mapping[str, Any], unknown: str | None) -> Any:
    tokens, scores = values["tokens"], values["scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(tokens, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = bool(values.get("add_space_prefix", True))
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * spaced, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * spaced])
    return backend
