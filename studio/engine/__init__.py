"""The only part of Whetstone that imports torch, transformers and peft."""

import logging

# On import, bitsandbytes looks for an optional kernel, and may then urge the user to trust remote code for it.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: not record.getMessage().startswith("Failed to load CPU gemm_4bit_forward")
)
