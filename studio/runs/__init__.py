"""Run folders: their settings, status, metrics and checkpoints."""
