"""A new model with random weights, from a size preset. Nothing is downloaded for it."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from studio import files
from studio.config import RunConfig
from studio.config.run import preset_of
from studio.data import read_examples
from studio.data.examples import Conversation, Document, Example
from studio.engine.model.loader import load_tokenizer
from studio.engine.text.tokenizer import complete, from_override
from studio.events import Monitor
from studio.models.lookup import resolve
from studio.models.trust import Trust

END_OF_TEXT = "<|endoftext|>"
MAX_TOKENIZER_CHARACTERS = 200_000_000  # More text no longer changes the merges much.


def tokenizer_for(config: RunConfig, trust: Trust, monitor: Monitor) -> PreTrainedTokenizerBase:
    """The one that the settings name, or else the teacher's, or else a new one."""
    preset = preset_of(config.model)
    assert preset
    if config.teacher:
        teacher = resolve(config.teacher, monitor, weights=False, trust=trust)
        return load_tokenizer(teacher, config.tokenizer)
    if config.tokenizer:
        return complete(from_override(Path(config.tokenizer), lambda: None, trust))
    return train_tokenizer(config, preset.vocabulary, monitor)


def create(config: RunConfig, trust: Trust, folder: Path, monitor: Monitor) -> None:
    """Writes the weights and the tokenizer into `folder`. The same settings give the same model."""
    preset = preset_of(config.model)
    assert preset
    tokenizer = tokenizer_for(config, trust, monitor)
    vocabulary = max(tokenizer.get_vocab().values()) + 1
    files.require_space(folder, 4 * preset.parameters(vocabulary), "The new model")
    monitor.progress("Creating the model")
    shape = AutoConfig.for_model(
        **preset.model_config(vocabulary),
        max_position_embeddings=max(config.data.max_length, 2048),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,  # A padding row is frozen at zero, and is often the end-of-text token's.
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.training.seed)
        model = AutoModelForCausalLM.from_config(shape, dtype=torch.float32, trust_remote_code=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    monitor.log(f"The new model has {model.num_parameters():,} parameters and {vocabulary:,} tokens.")


def train_tokenizer(config: RunConfig, size: int, monitor: Monitor) -> PreTrainedTokenizerBase:
    """A byte-level BPE that splits text as GPT-2 does, which llama.cpp knows."""
    examples = read_examples(config.data, monitor)

    def texts() -> Iterator[str]:
        characters = 0
        for count, example in enumerate(examples):
            if count % 1000 == 0:
                monitor.progress("Training the tokenizer", count, unit="examples")
            for text in _texts(example):
                characters += len(text)
                yield text
            if characters > MAX_TOKENIZER_CHARACTERS:
                return

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts(), trainer)
    return complete(
        PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT)
    )


def _texts(example: Example) -> list[str]:
    if isinstance(example, Document):
        return [example.text]
    messages = (
        example.messages
        if isinstance(example, Conversation)
        else example.prompt + example.chosen + example.rejected
    )
    # With the role as the default template writes it, so that it becomes one token.
    texts = [f"{message['role'].capitalize()}:\n{message['content']}" for message in messages]
    return texts + [json.dumps(message["tool_calls"]) for message in messages if message.get("tool_calls")]
