"""Blocks with frozen weights and plain LoRA, in fewer steps and less memory than autograd gives them."""
