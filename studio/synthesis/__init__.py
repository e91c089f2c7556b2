"""Datasets that a teacher writes: the recipes, the teacher behind an API, and the journal of its replies."""
