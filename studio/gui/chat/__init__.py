"""Talking to one model, or to two side by side."""

from studio.gui.chat.view import ChatView

__all__ = ["ChatView"]
