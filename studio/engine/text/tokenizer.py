"""Loading a tokenizer that is ready for conversations."""

from collections.abc import Callable
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from studio.errors import StudioError
from studio.models.trust import Trust

# Ordinary words and the model's own end-of-text token: a base model has no untrained embedding to learn.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
HOW_TO_TRUST = (
    "If you trust its authors, allow it with --trust-remote-code, or “Run the model's own code” in the window. "
    "trust_remote_code in a run file does so too, but not if the file lies in a run's or a model's folder."
)
_CHOOSE = "Choose a tokenizer.json, or leave the setting empty to use the model's own."
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|im_end|>", "[EOS]", "[SEP]")


def complete(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Gives the tokenizer an end-of-text token and a chat template, where it lacks them."""
    if tokenizer.eos_token is None:
        vocabulary = tokenizer.get_vocab()
        tokenizer.eos_token = next((token for token in _END_OF_TEXT if token in vocabulary), None)
    if tokenizer.eos_token is None:
        raise StudioError(
            "The tokenizer has no end-of-text token, so the model could not learn to stop.",
            "Name one as eos_token in a tokenizer_config.json beside it.",
            field="tokenizer",
        )
    if not tokenizer.chat_template:
        tokenizer.chat_template = ("{{ bos_token }}" if adds_bos(tokenizer) else "") + DEFAULT_TEMPLATE
    return tokenizer


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def from_folder(folder: Path, trust: Trust) -> PreTrainedTokenizerBase | None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust.allows(folder))
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        if "trust_remote_code" in str(error):
            raise StudioError(
                f"The tokenizer in {folder} brings its own Python code.",
                HOW_TO_TRUST,
                field="trust_remote_code",
            ) from None
        return None
    # Without its files, transformers builds a tokenizer that holds only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def from_override(
    path: Path, load_own: Callable[[], PreTrainedTokenizerBase | None], trust: Trust
) -> PreTrainedTokenizerBase:
    """`path` is a tokenizer.json or its folder, to use in place of the model's own."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise StudioError(f"There is no tokenizer at {file}.", _CHOOSE, field="tokenizer")
    if file.name == "tokenizer.json" and file.with_name("tokenizer_config.json").exists():
        tokenizer = from_folder(file.parent, trust)
        if tokenizer is not None:
            return tokenizer
    try:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file))
    except Exception:
        raise StudioError(f"{file} cannot be read as a tokenizer.", _CHOOSE, field="tokenizer") from None
    # A bare tokenizer.json names neither special tokens nor a template: take the model's, where they fit.
    own = load_own()
    vocabulary = tokenizer.get_vocab()
    if own is not None:
        for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
            if getattr(own, name) in vocabulary:
                setattr(tokenizer, name, getattr(own, name))
        if all(token in vocabulary for token in own.get_added_vocab() if token in str(own.chat_template)):
            tokenizer.chat_template = own.chat_template
    return tokenizer
