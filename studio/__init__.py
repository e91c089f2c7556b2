"""Whetstone: fine-tune language models on your own machine. The public API is in docs/api.md."""

__version__ = "0.1.0"
