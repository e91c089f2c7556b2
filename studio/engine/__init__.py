"""The only part of Whetstone that imports torch, transformers and peft."""
