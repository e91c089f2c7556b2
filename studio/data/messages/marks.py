"""What a turn says about whether it is to be trained: masks, weights and thumbs."""

from typing import Any

from studio.data.columns import plain
from studio.data.messages import Turn, as_text, fields_of, first
from studio.data.rows import BadRow

_WEIGHT_KEYS = ("weight", "lossweight", "loss", "lossmask", "steplossmask", "lossscale")
_TRAINED_KEYS = (*_WEIGHT_KEYS, "train", "training", "trainable", "hasloss")
_UNTRAINED_KEYS = ("masked", "ignore")
THUMB_KEYS = ("rating", "feedback", "thumbs", "thumb", "vote", "label", "annotation")
# Words that can only be a thumb down. "No" and "down" may say something else.
THUMBS_DOWN = ("thumbs_down", "thumbs down", "thumbsdown", "downvote", "dislike", "disliked", "bad", "👎")
_GRADE_KEYS = ("rating", "score", "reward", "mask")
_PRIVATE_KEYS = ("private", "isprivate", "internal", "isinternal")
_PUBLIC_KEYS = ("public", "ispublic")
MASK_KEYS = (*_TRAINED_KEYS, *_UNTRAINED_KEYS)


def is_yes(value: Any) -> bool:
    return value is True or as_text(value).strip().lower() in ("true", "yes", "1", "1.0")


def is_no(value: Any) -> bool:
    return value is False or as_text(value).strip().lower() in ("false", "no", "0", "0.0")


def is_untrained(fields: Turn) -> bool:
    return _is_masked(fields) or bool(thumb_down(fields))


def private_by(fields: Turn) -> str:
    """The key that marks the turn as a note among a helpdesk's staff, if one does."""
    keys = [key for key in _PRIVATE_KEYS if key in fields and is_yes(fields[key])]
    keys += [key for key in _PUBLIC_KEYS if key in fields and is_no(fields[key])]
    return keys[0] if keys else ""


def thumb_down(fields: Turn) -> str:
    """The key under which the turn has one, if it does."""
    return next((key for key in THUMB_KEYS if key in fields and _is_thumb_down(fields[key])), "")


def without_thumbs(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    return {key: value for key, value in turn.items() if plain(key) not in THUMB_KEYS}


def unused_grades(turn: Turn) -> dict[str, str]:
    """The numbers on a trained answer that say how much it should count, such as a weight of 0.2."""
    fields = fields_of(turn)
    if is_untrained(fields):
        return {}
    grades = {key: fields[key] for key in _GRADE_KEYS if isinstance(fields.get(key), int | float)}
    weights = {key: fields[key] for key in _WEIGHT_KEYS if key in fields and not is_yes(fields[key])}
    return {key: as_text(value) for key, value in (grades | weights).items()}


def require_whole(fields: Turn) -> None:
    """Axolotl can mask some of an answer's parts, or ranges of its text."""
    pieces = fields.get("traindetail") or fields["content"]
    if not isinstance(pieces, list) or is_no(fields.get("weight")):
        return
    marked = [fields_of(piece) for piece in pieces if isinstance(piece, dict)]
    if any(_is_masked(one) for one in marked if one.keys() & {"text", "beginoffset"}):
        raise BadRow("Part of an answer is masked, and only whole answers can be.")


def _is_masked(fields: Turn) -> bool:
    marked_off = any(is_no(fields[key]) for key in _TRAINED_KEYS if key in fields)
    return marked_off or any(is_yes(fields[key]) for key in _UNTRAINED_KEYS if key in fields)


def _is_thumb_down(mark: Any) -> bool:
    """A number may be on any scale, so only words and -1 count."""
    if isinstance(mark, dict):
        mark = first(fields_of(mark), (*THUMB_KEYS, "value", "type"))
    return plain(as_text(mark)[:20]) in (*THUMBS_DOWN, "false", "down") or as_text(mark) == "-1"
