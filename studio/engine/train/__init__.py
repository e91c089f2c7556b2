"""The one training loop, and all that joins it."""
