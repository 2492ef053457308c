"""A reward that can be checked. `answer` is a field of each record, beside its `prompt`."""

import re


def starts_with_answer(completions: list[str], answer: list[int | str]) -> list[float]:
  numbers = (re.match(r'\s*(\d+)', text) for text in completions)
  return [
    float(bool(one) and int(one[1]) == int(right))
    for one, right in zip(numbers, answer, strict=True)
  ]
