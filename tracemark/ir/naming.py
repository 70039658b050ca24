"""Distinct names for inputs, outputs, sizes and parts."""


def unique(wanted: str, taken: set[str]) -> str:
    """Takes the name, with a number after it if need be."""
    name, number = wanted, 0
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name
