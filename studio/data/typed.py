"""A spreadsheet's cell that is no text. It is read as the text that it shows, and written back as what it was."""

from datetime import datetime, timedelta
from typing import Self

_DAYS_1900_TO_1904 = 1462
_DAY_ZERO = datetime(1899, 12, 30)
_FIRST_TRUE_DAY = 61  # Excel counts a 29 February 1900, which never was.


class Typed(str):
    """A date or a time is a number of days, as Excel counts them, under a format that shows it so."""

    __slots__ = ("number_format", "value")
    value: float | bool
    number_format: str

    def __new__(cls, text: str, value: float = 0, number_format: str = "General") -> Self:
        cell = super().__new__(cls, text)
        cell.value = value
        cell.number_format = number_format
        return cell

    @property
    def is_moment(self) -> bool:
        from openpyxl.styles.numbers import is_date_format

        return bool(is_date_format(self.number_format))

    def since_1904(self) -> "Typed":
        """For a workbook that counts its days from 1904. A time of day and a duration count from nothing."""
        from openpyxl.styles.numbers import is_timedelta_format

        is_date = self.is_moment and self.value >= 1 and not is_timedelta_format(self.number_format)
        return Typed(self, self.value + _DAYS_1900_TO_1904 * is_date, self.number_format)


def boolean_cell(value: bool) -> Typed:
    return Typed("TRUE" if value else "FALSE", value)


def date_cell(text: str, iso: str) -> str:
    """Plain `text` if Excel could not hold the date."""
    try:
        days = (datetime.fromisoformat(iso).replace(tzinfo=None) - _DAY_ZERO) / timedelta(days=1)
    except ValueError:
        return text
    number_format = "yyyy-mm-dd" if days.is_integer() else "yyyy-mm-dd hh:mm:ss"
    return Typed(text, days, number_format) if days >= _FIRST_TRUE_DAY else text
