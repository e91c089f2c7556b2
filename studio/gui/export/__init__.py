"""The Export view."""

from studio.gui.export.view import ExportView

__all__ = ["ExportView"]
