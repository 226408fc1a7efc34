"""The one exception that means "you can fix this": commands print it without a traceback."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class FasError(ValueError):
    """A problem with the caller's input or set-up. The message names the file, row or option."""


def require_choice(what: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise FasError(f"unknown {what} {value!r}. {suggestion(value, choices)}")


def suggestion(value: str, choices: Collection[str]) -> str:
    nearest = get_close_matches(str(value), list(choices), n=1)
    nearest = nearest or [choice for choice in sorted(choices) if value and choice.startswith(str(value))]
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(sorted(choices)[:20])}."


@contextmanager
def requiring_extra(extra: str, feature: str) -> Iterator[None]:
    """Wraps the imports of packages that only some users install."""
    try:
        yield
    except ImportError as error:
        raise FasError(
            f"{feature} needs the '{extra}' extra ({error}). In a clone: pip install '.[{extra}]'"
        ) from error
