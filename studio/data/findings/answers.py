"""Answers that are out of line: misspelt and rare labels, conflicts, and broken JSON."""

from collections import Counter
from collections.abc import Iterator

from studio.config import DataConfig
from studio.data.answers import folded
from studio.data.answers.label_slips import shared_start
from studio.data.columns import typeable
from studio.data.findings.wording import first_lines, marked
from studio.data.rows import counted, listed, quoted
from studio.data.selection import Selection
from studio.results.data import Finding, Remedy

_SEPARATE_REMEDIES = 3
_SHARED_CHARS = 16
_NO_LABEL = ("-", "?", "nan", "n/a", "unlabeled", "unlabelled")


def odd_answers(selection: Selection, config: DataConfig) -> Iterator[Finding]:
    checks = {
        "label_variants": _variants,
        "label_typos": _typos,
        "conflicts": _conflicts,
        "broken_json": _broken_json,
        "rare_labels": _rare_labels,
    }
    for name, check in checks.items():
        if name in selection.marks and selection.marks[name].any():
            yield check(selection, config)
    yield from _unlabelled(selection)
    if config.relabel and (renamed := _renamed(selection, config)):
        pairs = listed(f"{quoted(old, 30)} to {quoted(config.relabel[old], 30)}" for old in renamed)
        text = f"Answers renamed: {pairs}."
        yield Finding("relabelled", "info", text, remedies=(Remedy("Undo the renaming", {"relabel": {}}),))


def _renamed(selection: Selection, config: DataConfig) -> list[str]:
    """The answers that some row has. The files' were counted before any edit."""
    dataset = selection.dataset
    rows = Counter(dataset.about["renamed"])
    if selection.validation is not None:
        rows.update(selection.validation.about["renamed"])
    for row, edit in dataset.applied.items():
        rows.subtract(cell for cell in dataset.own_cells(row).values() if isinstance(cell, str))
        if edit.keep is not False:
            rows.update(cell for cell in dataset.cells(row).values() if isinstance(cell, str))
    return [old for old in config.relabel if rows[old] > 0]


def _unlabelled(selection: Selection) -> Iterator[Finding]:
    """SNLI writes -1 where its judges disagreed. Beside 0 and 1 alone, or beside -2, it is a label like them."""
    counts = selection.label_counts()
    blanks = [label for label in counts if label.casefold() in _NO_LABEL and "+" not in counts]
    if counts.keys() >= {"-1", "0", "1", "2"} and "-2" not in counts:
        blanks.append("-1")
    about = selection.dataset.about
    column = about["mapping"].get("response")
    if blanks and column in about["columns"]:
        rows = counted(sum(counts[label] for label in blanks), "row")
        text = f"{rows} with the label {listed(map(quoted, blanks))}, which seems to mean that there is none."
        where = [*about["where"], f"{typeable(column)} != {'|'.join(blanks)}"]
        yield Finding("unlabelled", "warning", text, remedies=(Remedy("Leave them out", {"where": where}),))


def _variants(selection: Selection, config: DataConfig) -> Finding:
    variants = selection.answer_marks.labels.variants
    remedy = _renaming("Merge spellings", config, variants)
    return _misspelt(selection, "label_variants", "differs only in case or spacing", variants, [remedy])


def _typos(selection: Selection, config: DataConfig) -> Finding:
    typos = selection.answer_marks.labels.typos
    # One of them may be a label in its own right.
    remedies = [
        _renaming(f"{quoted(typo, 20)} is {quoted(right, 20)}", config, {typo: right})
        for typo, right in list(typos.items())[:_SEPARATE_REMEDIES]
    ]
    if len(typos) > 1:
        remedies.insert(0, _renaming("Correct them all", config, typos))
    return _misspelt(selection, "label_typos", "looks like a typo", typos, remedies)


def _misspelt(
    selection: Selection, name: str, what: str, renamed: dict[str, str], remedies: list[Remedy]
) -> Finding:
    mask = selection.marks[name]
    count = int(mask.sum())
    pairs = listed((f"{quoted(wrong, 30)} for {quoted(right, 30)}" for wrong, right in renamed.items()), 6)
    text = (
        f"{counted(count, 'row')} with a label that {what}: {pairs} ({first_lines(selection, mask)}). "
        "The model learns each spelling as a label of its own."
    )
    return Finding(name, "warning", text, count, tuple(remedies))


def _renaming(label: str, config: DataConfig, renamed: dict[str, str]) -> Remedy:
    # An answer is renamed only once, so earlier renamings must lead straight to the new name.
    earlier = {old: renamed.get(new, new) for old, new in config.relabel.items()}
    return Remedy(label, {"relabel": renamed | earlier})


def _conflicts(selection: Selection, config: DataConfig) -> Finding:
    index = selection.dataset.index
    mask = selection.marks["conflicts"]
    same = mask & (index["prompt"] == index["prompt"][mask.argmax()])
    rows = sorted(row for _, row, _ in selection.answers.representatives("answer", same))
    texts = map(selection.answers.text, rows)
    first, second = _differences(*list({folded(text): text for text in texts}.values())[:2])
    what = f"giving one prompt different answers, such as {quoted(first, 30)} and {quoted(second, 30)}"
    return marked(selection, config, "conflicts", what, "The model learns to give either.")


def _differences(first: str, second: str) -> tuple[str, str]:
    """Each on one line, and without a long start that both have."""
    first, second = (" ".join(text.split()) for text in (first, second))
    shared = shared_start(first, second)
    if shared <= _SHARED_CHARS:
        return first, second
    start = first.find(" ", shared - _SHARED_CHARS, shared) + 1 or shared - _SHARED_CHARS
    return f"…{first[start:]}", f"…{second[start:]}"


def _broken_json(selection: Selection, config: DataConfig) -> Finding:
    row = int(selection.marks["broken_json"].argmax())
    consequence = (
        f"The answer on line {selection.dataset.place(row)[1]} {selection.answer_marks.breach(row)}. "
        "The model learns to break the form too."
    )
    return marked(selection, config, "broken_json", "breaking the JSON form of the others", consequence)


def _rare_labels(selection: Selection, config: DataConfig) -> Finding:
    rare = selection.answer_marks.labels.rare
    what = f"with a rare label: {listed(f'{quoted(label, 30)} has {rows}' for label, rows in rare.items())}"
    consequence = "The model will seldom give a label that it has hardly seen. More examples would help."
    return marked(selection, config, "rare_labels", what, consequence)
