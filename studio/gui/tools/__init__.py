"""The Tools screen: answering a sheet, serving, pruning and merging."""
