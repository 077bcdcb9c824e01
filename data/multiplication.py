"""A tool for products.jsonl, and the check of its answers."""

import re


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if not (isinstance(a, int) and isinstance(b, int)):  # a string times a number could fill the memory
        raise TypeError("a and b must be whole numbers")
    return a * b


def correct(completions: list[list[dict[str, str]]], product: list[int]) -> list[float]:
    """1 if the last number in the final reply is the product, so a list of guesses gains nothing.

    A call earns nothing by itself.
    """
    numbers = [re.findall(r"\d+(?:\.\d+)?", messages[-1]["content"].replace(",", "")) for messages in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, product, strict=True)]
