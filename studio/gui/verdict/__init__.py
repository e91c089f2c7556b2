"""The tabs of a run that show whether it got better: its samples and its verdict."""
