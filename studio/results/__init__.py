"""What jobs return: frozen records without tensors, which any layer above may import."""
