"""The screens about runs, and Settings."""
