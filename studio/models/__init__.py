"""What a model is, without torch: where its files are, how it was trained, and which family it belongs to."""
