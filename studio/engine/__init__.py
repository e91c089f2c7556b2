"""The only part of Whetstone that imports torch, transformers and peft."""

from studio.engine import compat

compat.refuse_hub_kernels()  # Here, since it has to come before any import of bitsandbytes.
