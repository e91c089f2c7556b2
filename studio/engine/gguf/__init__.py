"""The GGUF format: reading, writing, tensor names, vocabularies and block quantization."""
