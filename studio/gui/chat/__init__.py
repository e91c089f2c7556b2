"""Talking to one model, or to two side by side."""
