"""The steps from a goal to a run."""
