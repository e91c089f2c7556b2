"""Scores for a model, and the verdict that they support."""
