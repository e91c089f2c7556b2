"""The data inspector: every row, an example as the model sees it, token lengths and findings."""
