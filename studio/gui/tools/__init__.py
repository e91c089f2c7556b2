"""The Tools screen: pruning and merging."""
