"""A number as Excel shows it under a format such as "$"#,##0.00 or [h]:mm."""

import datetime
import math
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

from studio.data.typed import Typed

# Each match is text to show, text to skip (padding, colours, conditions), or a code.
_TOKEN = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]*)[^\]]*\]'
    r"|(?P<code>general|am/pm|a/p|\[(?:h+|m+|s+)\]|y+|m+|d+|h+|s+(?:\.0+)?|e[+-]|[0#?.,%/@;])"
    r"|\[(?P<comparison><=|>=|<>|<|>|=)(?P<bound>-?\d+\.?\d*)\]|\[[^\]]*\]|[_*].|(?P<bare>.)",
    re.IGNORECASE,
)
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGITS = ("0", "#", "?")
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DAY_S = 86400
_EXCEL_ROUNDING = Context(prec=700, rounding=ROUND_HALF_UP)

# A code in lower case, or text to show after a quotation mark, so that the two cannot be confused.
Tokens = tuple[str, ...]


def built_in(number: int) -> str:
    """The format that a file names by number alone."""
    from openpyxl.styles.numbers import BUILTIN_FORMATS

    if 27 <= number <= 36 or 50 <= number <= 58:  # East Asian
        return "h:mm:ss" if 32 <= number <= 35 else "yyyy-mm-dd"
    return BUILTIN_FORMATS.get(number, "General")


def number_cell(value: float, number_format: str, from_1904: bool) -> Typed:
    cell = Typed(shown(value, number_format, from_1904), value, number_format)
    return cell.since_1904() if from_1904 else cell


def shown(value: float, number_format: str, from_1904: bool = False) -> str:
    """Whole dates are written year first: their look depends on the reader's country, not on the file."""
    if number_format == "General" or not math.isfinite(value):
        return _general(value)
    tokens, signed = _section(value, number_format)
    if any(token[0] in "ymdhs[" for token in tokens):
        try:
            return _moment(value, tokens, from_1904).strip()
        except OverflowError:
            return _general(value)
    text = _number(abs(value), tokens).strip()
    return f"-{text}" if signed and value < 0 and re.search("[1-9]", text) else text


def _general(value: float) -> str:
    text = f"{value:.15G}"
    return f"{Decimal(text):f}" if 1e-9 <= abs(value) < 1 else text  # Python starts on exponents sooner.


@lru_cache(256)
def _sections(number_format: str) -> list[tuple[Tokens, tuple[str, float] | None]]:
    """The parts between semicolons, each with its condition."""
    sections = []
    tokens: list[str] = []
    condition: tuple[str, float] | None = None
    for match in _TOKEN.finditer(number_format[:255]):
        if match["code"] == ";":
            sections.append((tuple(tokens), condition))
            tokens = []
            condition = None
        elif match["code"]:
            tokens.append(match["code"].lower())
        elif match["comparison"]:
            condition = match["comparison"], float(match["bound"])
        elif text := match["quoted"] or match["escaped"] or match["currency"] or match["bare"]:
            tokens.append(f'"{text}')
    return [*sections, (tuple(tokens), condition)]


def _section(value: float, number_format: str) -> tuple[Tokens, bool]:
    """The part that applies, and whether it leaves the minus sign to us. The parts are for +, - and 0."""
    sections = _sections(number_format)
    if any(condition for _, condition in sections):
        fitting = (tokens for tokens, test in sections if not test or _COMPARISONS[test[0]](value, test[1]))
        tokens = next(fitting, ("general",))
        return tokens, tokens[:1] not in (('"-',), ('"(',))
    if value < 0 and len(sections) > 1 and "@" not in sections[1][0]:
        return sections[1][0], False
    return sections[2 if value == 0 and len(sections) > 2 else 0][0], True


def _literal(token: str) -> str:
    return token.removeprefix('"')


def _number(value: float, tokens: Tokens) -> str:
    if not any(token in _DIGITS for token in tokens):
        return "".join(_general(value) if token in ("general", "@") else _literal(token) for token in tokens)
    # Excel keeps 15 digits, so 2.675 rounds up although the nearest float is below it.
    number = Decimal(_general(value)).scaleb(2 * tokens.count("%"))
    if "/" in tokens and (fraction := _fraction(number, tokens)):
        return fraction
    for mark in ("e+", "e-"):
        if mark in tokens:
            at = tokens.index(mark)
            return _scientific(number, tokens[:at], mark, tokens[at + 1 :])
    return _fixed(number, tokens)


def _fixed(number: Decimal, tokens: Tokens) -> str:
    places = [n for n, token in enumerate(tokens) if token in _DIGITS] or [0]
    commas = [n for n, token in enumerate(tokens) if token == ","]
    number = number.scaleb(-3 * sum(n > places[-1] for n in commas))  # Each last comma means thousands.
    tokens = tuple(token for token in tokens if token != ",")
    point = tokens.index(".") if "." in tokens else len(tokens)
    decimals = sum(token in _DIGITS for token in tokens[point:])
    rounded = number.quantize(Decimal(1).scaleb(-decimals), context=_EXCEL_ROUNDING)
    whole, _, part = f"{rounded:f}".partition(".")
    grouped = any(places[0] < n < places[-1] for n in commas)
    digits = iter(part.rstrip("0"))
    after = (
        next(digits, "0" * (token == "0")) if token in _DIGITS else _literal(token)
        for token in tokens[point:]
    )
    return _whole(whole.lstrip("0"), tokens[:point], grouped) + "".join(after)


def _whole(digits: str, tokens: Tokens, grouped: bool) -> str:
    """Fills the places from the right. The first takes all the digits that are left."""
    places = [n for n, token in enumerate(tokens) if token in _DIGITS]
    pieces = ["" if token in _DIGITS else _literal(token) for token in tokens]
    digits = digits.rjust(tokens.count("0"), "0")
    if not places:
        return "".join(pieces) + digits
    if grouped and digits:
        digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    for place in reversed(places[1:]):
        pieces[place] = digits[-1:]
        digits = digits[:-1]
    pieces[places[0]] = digits
    return "".join(pieces)


def _scientific(number: Decimal, mantissa: Tokens, mark: str, exponent: Tokens) -> str:
    point = mantissa.index(".") if "." in mantissa else len(mantissa)
    step = max(sum(token in _DIGITS for token in mantissa[:point]), 1)
    precision = step + sum(token in _DIGITS for token in mantissa[point:])
    power = (
        Context(prec=precision, rounding=ROUND_HALF_UP).plus(number).adjusted() // step * step
        if number
        else 0
    )
    sign = "-" if power < 0 else "+" * (mark == "e+")
    return f"{_fixed(number.scaleb(-power), mantissa)}E{sign}{_whole(str(abs(power)), exponent, False)}"


def _fraction(number: Decimal, tokens: Tokens) -> str | None:
    """For formats such as # ?/? and ?/16."""
    form = re.fullmatch(r"([^#0?]*)([#0?]+ +)?[#0?]+/([#?]+|[1-9]\d*)(.*)", "".join(map(_literal, tokens)))
    if not form:
        return None
    before, mixed, under, after = form.groups()
    if under.isdigit():
        denominator = int(under)
        numerator = int(number * denominator + Decimal("0.5"))
    else:
        numerator, denominator = Fraction(number).limit_denominator(10 ** len(under) - 1).as_integer_ratio()
    whole, rest = divmod(numerator, denominator) if mixed else (0, numerator)
    parts = [str(whole)] * bool(whole) + [f"{rest}/{denominator}"] * bool(rest)
    return before + (" ".join(parts) or "0") + after


def _moment(days: float, tokens: Tokens, from_1904: bool) -> str:
    decimals = max((len(token.partition(".")[2]) for token in tokens if token[0] == "s"), default=0)
    seconds = round(days * _DAY_S, decimals)
    # Excel counts a 29 February 1900, which never was.
    epoch = (
        datetime.datetime(1904, 1, 1) if from_1904 else datetime.datetime(1899, 12, 31 if days < 60 else 30)
    )
    sign = "-" if seconds < 0 else ""
    moment = epoch + datetime.timedelta(seconds=abs(seconds))
    tokens = _with_minutes(tokens)
    units = {token[0] for token in tokens}
    if units >= set("ymd"):
        return str(moment if "h" in units else moment.date()).removesuffix(" 00:00:00")
    return sign + "".join(_field(token, moment, abs(seconds), "a" in units) for token in tokens)


def _with_minutes(tokens: Tokens) -> Tokens:
    """An m after hours or before seconds is minutes, which become n here."""
    codes = [(n, token.lstrip("[")[0]) for n, token in enumerate(tokens) if token[0] in "ymdhs["]
    units = f" {''.join(unit for _, unit in codes)} "
    minutes = {n for at, (n, _) in enumerate(codes) if units[at] == "h" or units[at + 2] == "s"}
    return tuple(
        token.replace("m", "n") if n in minutes and token in ("m", "mm") else token
        for n, token in enumerate(tokens)
    )


def _field(token: str, moment: datetime.datetime, seconds: float, twelve_hours: bool) -> str:
    size = len(token)
    match token[0]:
        case "y":
            return f"{moment.year % 100:02}" if size <= 2 else str(moment.year)
        case "m" if size > 2:
            return _MONTHS.split()[moment.month - 1][: {3: 3, 5: 1}.get(size)]
        case "d" if size > 2:
            return _WEEKDAYS.split()[moment.weekday()][: 3 if size == 3 else None]
        case "m" | "d" | "h" | "n":
            hour = (moment.hour % 12 or 12) if twelve_hours else moment.hour
            number = {"m": moment.month, "d": moment.day, "h": hour, "n": moment.minute}[token[0]]
            return str(number).zfill(min(size, 2))
        case "s":
            whole, point, zeros = token.partition(".")
            return str(moment.second).zfill(len(whole)) + point + f"{moment.microsecond:06}"[: len(zeros)]
        case "[":
            return str(int(seconds // {"h": 3600, "m": 60, "s": 1}[token[1]])).zfill(size - 2)
        case "a":
            return token.upper().split("/")[moment.hour >= 12]
    return _literal(token)
