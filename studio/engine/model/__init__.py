"""A trained model in torch: the one loader, adapters, merging, low-bit bases and constraints."""
