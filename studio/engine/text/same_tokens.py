"""Whether two models mean the same by each token id. Equal sizes don't show that."""

from transformers import PreTrainedTokenizerBase

from studio.errors import StudioError


def require_same_tokens(
    first: tuple[str, PreTrainedTokenizerBase],
    second: tuple[str, PreTrainedTokenizerBase],
    remedy: str,
    field: str,
) -> None:
    """Each model is given as its name and its tokenizer."""
    ours, theirs = (
        {number: token for token, number in one.get_vocab().items()} for _, one in (first, second)
    )
    if differing := [
        number for number in ours.keys() | theirs.keys() if ours.get(number) != theirs.get(number)
    ]:
        number = min(differing)
        here, there = (repr(tokens[number]) if number in tokens else "missing" for tokens in (ours, theirs))
        raise StudioError(
            f"The tokenizers differ in {len(differing):,} of their tokens: number {number} is {here} in "
            f"{first[0]}, and {there} in {second[0]}.",
            remedy,
            field=field,
        )
