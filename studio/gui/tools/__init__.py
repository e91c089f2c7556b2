"""The Tools screen: pruning and merging."""

from studio.gui.tools.view import ToolsView

__all__ = ["ToolsView"]
