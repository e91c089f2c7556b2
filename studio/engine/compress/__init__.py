"""Making models smaller: fake quantization, pruning, merging, and new models from presets."""
