"""Columns that no example is made from: a warning for those that seem to matter, and a note for the rest."""

from collections.abc import Iterator, Sequence

from studio.config import DataConfig
from studio.data import columns
from studio.data.columns import typeable
from studio.data.findings.dependence import needed_columns
from studio.data.findings.evidence import Evidence, word_set
from studio.data.findings.quality import quality_columns
from studio.data.mapping import vocabulary
from studio.data.mapping.vocabulary import name_words
from studio.data.rows import listed, quoted
from studio.results.data import Finding, Remedy

_TITLES = {"system": "the system prompt", "history": "the earlier turns", "tools": "the tools"}
_BETTER = word_set(
    "corrected correction revised revision improved edited rewritten better ideal gold reference"
)


def leftovers(evidence: Evidence, config: DataConfig) -> Iterator[Finding]:
    unused = evidence.dataset.about["unused"]
    if not unused:
        return
    warnings = _named_parts(evidence, config, unused)
    warnings |= _better_answers(evidence, config, unused)
    warnings |= quality_columns(evidence, [name for name in unused if name not in warnings])
    warnings |= needed_columns(evidence, config, [name for name in unused if name not in warnings])
    yield from {finding.text: finding for finding in warnings.values()}.values()
    if rest := [name for name in unused if name not in warnings]:
        yield Finding("unused_columns", "info", f"Columns not used: {listed(map(quoted, rest), 8)}.")


def _better_answers(evidence: Evidence, config: DataConfig, unused: Sequence[str]) -> dict[str, Finding]:
    """A log of a model's answers often has a person's correction beside them."""
    response = evidence.dataset.about["mapping"].get("response")
    names = [name for name in unused if name_words(name) & _BETTER and vocabulary.suggests(name, "response")]
    if not response or not names or name_words(response) & _BETTER:
        return {}
    name = names[0]
    cells = [(row.cells.get(name), row.answer) for row in evidence.rows]
    others = sum(isinstance(cell, str) and cell.strip() not in ("", answer.strip()) for cell, answer in cells)
    if not others:
        return {}
    text = f"{quoted(name)} seems to hold a better answer in {evidence.share(others)}, and is not used."
    is_plain = response in evidence.dataset.about["columns"]
    choice = f"{{{typeable(name)},{typeable(response)}|first}}" if is_plain else name
    remedy = Remedy("Train that answer", evidence.with_part(config, "response", choice))
    return {name: Finding("better_answer", "warning", text, remedies=(remedy,))}


def _named_parts(evidence: Evidence, config: DataConfig, unused: Sequence[str]) -> dict[str, Finding]:
    """These are detected by their names, but not once the user has chosen the prompt and the answer."""
    mapping = evidence.dataset.about["mapping"]
    found = {}
    for part, title in _TITLES.items():
        name = columns.guess(part, unused)
        if (
            not name
            or part in mapping
            or "text" in mapping
            or (part == "history" and "prompt" not in mapping)
        ):
            continue
        if any(row.cells.get(name) not in (None, "", [], "[]") for row in evidence.rows):
            text = f"{quoted(name)} seems to hold {title}, and is not used. The answers may depend on it."
            remedy = Remedy(f"Use it as {title}", evidence.with_part(config, part, name))
            found[name] = Finding("unused_part", "warning", text, remedies=(remedy,))
    return found
