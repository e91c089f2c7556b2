"""Examples to token ids: the tokenizer, the chat template, the encoder and the cached corpus."""
