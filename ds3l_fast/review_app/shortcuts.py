"""Assigns the digit keys to classes, so that a key keeps its class across edits and restarts."""

from collections.abc import Iterable, Mapping

DIGITS = range(1, 10)


def assign_shortcuts(classes: Iterable[str], previous: Mapping[str, int]) -> dict[str, int]:
    """Return the digit of each class in `classes` or `previous` that has one.

    A class that no longer exists keeps its digit, since an undo may restore it, until no other digit is free.
    """
    classes, shortcuts = list(classes), dict(previous)
    for name in classes:
        if name in shortcuts:
            continue
        unused_digits = [digit for digit in DIGITS if digit not in shortcuts.values()]
        removed_classes = sorted(shortcuts.keys() - set(classes), key=shortcuts.__getitem__)
        if unused_digits or removed_classes:
            shortcuts[name] = unused_digits[0] if unused_digits else shortcuts.pop(removed_classes[0])
    return shortcuts
