"""Runs a part of each test's combinations, in which every parameter has every value."""

from itertools import groupby

# Equality with unsharded training is tested in every combination.
ALWAYS_WHOLE = {"test_parity"}


def values(item):
    """As pairs of a parameter's name and its value."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return {(name, repr(value)) for name, value in given.items()}


def cover(cases):
    """Takes the case with the most new values, and among those the one with the least used."""
    wanted, used, chosen = set().union(*map(values, cases)), [], []
    while wanted or not chosen:
        best = max(cases, key=lambda c: (len(values(c) & wanted), -sum(map(used.count, values(c)))))
        wanted -= values(best)
        used += values(best)
        chosen.append(best)
    return chosen


def split(items):
    """The items to run, and the rest."""
    kept = set()
    for (module, _), group in groupby(items, lambda i: (i.module.__name__, i.originalname)):
        cases = list(group)
        kept.update(cases if module in ALWAYS_WHOLE else cover(cases))
    return [item for item in items if item in kept], [item for item in items if item not in kept]
