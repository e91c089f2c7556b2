"""Asks how much longer a finished run is to be."""

from PySide6.QtWidgets import QWidget

from studio.config import ResumeConfig, RunConfig
from studio.errors import StudioError
from studio.gui.widgets.dialogs import ask_text


def ask_new_length(parent: QWidget, name: str, config: RunConfig) -> ResumeConfig | None:
    """In steps if the run was set by steps, and otherwise in epochs. `config` is from the run's folder."""
    key, unit = ("max_steps", "step") if config.training.max_steps else ("epochs", "epoch")
    length = config.training.max_steps or config.training.epochs

    def request(typed: str) -> ResumeConfig:
        return ResumeConfig.parse({"run_dir": config.output_dir, key: typed})

    def problem(typed: str) -> str:
        try:
            total = getattr(request(typed), key)
        except StudioError as error:
            return f"Give a number of {unit}s. {error.remedy}" if typed else f"Give a number of {unit}s."
        return "" if total > length else f"Give more than {length:,.10g}: a run can only be made longer."

    text = (
        f"“{name}” was set to {length:,.10g} {unit}{'s' * (length != 1)}. It goes on from where it ended. "
        "Its present result stays as a checkpoint, and its verdict is deleted."
        f"\n\nHow many {unit}s should it have in all?"
    )
    typed = ask_text(parent, "Train further", text, "Train", f"{2 * length:.10g}", problem=problem)
    return request(typed) if typed else None
