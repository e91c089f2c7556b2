"""The user's preferences, shared by the window and the command line."""

from pathlib import Path
from typing import Literal, Self

from studio import files, paths
from studio.config.base import Section, setting

FORMAT_VERSION = 1


class Settings(Section):
    runs_dir: str | None = setting(None, "Runs folder", "Where new runs are saved.")
    models_dir: str | None = setting(
        None, "Models folder", "Where models are downloaded. Empty: the Hub's cache."
    )
    theme: Literal["system", "light", "dark"] = setting(
        "system", "Theme", "Light, dark, or as the system is."
    )

    @property
    def runs_path(self) -> Path:
        return paths.expand(self.runs_dir) if self.runs_dir else paths.data_dir() / "runs"

    @classmethod
    def load(cls) -> Self:
        path = paths.config_dir() / "settings.json"
        values = files.read_json(path, FORMAT_VERSION) if path.exists() else {}
        values.pop("format_version", None)
        return cls.parse(values)

    def save(self) -> None:
        files.write_json(
            paths.config_dir() / "settings.json", {"format_version": FORMAT_VERSION, **self.model_dump()}
        )
