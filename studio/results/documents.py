"""Where written examples come from: a passage of a document, and the teacher that wrote them."""

from dataclasses import dataclass
from pathlib import Path

from studio import files

FORMAT_VERSION = 1
TEACHER_FILE = "teacher.json"


@dataclass(frozen=True)
class Passage:
    """A part of one section. Each paragraph, list item and row of a table has a line of `text`."""

    text: str
    file: str
    headings: tuple[str, ...] = ()  # outermost first
    page: int | None = None  # where it starts, from 1

    @property
    def source(self) -> str:
        """Such as "handbook.pdf, page 3: Leave > Sick days"."""
        place = f"{self.file}, page {self.page}" if self.page else self.file
        return f"{place}: {' > '.join(self.headings)}" if self.headings else place

    @property
    def titled(self) -> str:
        """The text under its headings, which often say what it is about."""
        return f"{' > '.join(self.headings)}\n{self.text}" if self.headings else self.text


@dataclass(frozen=True, kw_only=True)
class TeacherRecord:
    """The model that wrote some data. None marks what an API does not tell."""

    name: str
    address: str | None = None  # the host, if it was behind an API
    parameters: int | None = None
    size_bytes: int | None = None
    answers: int = 0  # prompts that it answered
    seconds: float = 0.0  # that those took, without loading
    device: str | None = None

    def save(self, folder: Path) -> None:
        files.write_record(folder / TEACHER_FILE, self, FORMAT_VERSION)

    @staticmethod
    def load(folder: Path) -> "TeacherRecord | None":
        path = folder / TEACHER_FILE
        return files.read_record(path, TeacherRecord, FORMAT_VERSION) if path.is_file() else None
