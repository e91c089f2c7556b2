"""The forward pass: packed batches, attention, log-probabilities and fused kernels."""
