"""The six steps from a goal to a run."""
