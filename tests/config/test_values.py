import random
import string
from typing import Any, Literal

import pytest

from paxml_moe.config.values import Typed, convert, parse
from paxml_moe.errors import UserError
from paxml_moe.sharding.mesh import MeshShape


@pytest.mark.parametrize(
  ('text', 'annotation', 'expected'),
  [
    ('bfloat16', Literal['bfloat16', 'float32'], 'bfloat16'),
    ('"bfloat16"', str, 'bfloat16'),
    ('gs://b/x', Any, 'gs://b/x'),
    ('true', bool, True),
    ('none', int | None, None),
    ('1e4', int, 10_000),
    ('3', float, 3.0),
    ('2024', str, '2024'),
    ('fixed,448', str | None, 'fixed,448'),
    ('[1,8,1]', MeshShape, [1, 8, 1]),
    ('{fsdp: -1, expert: 2}', MeshShape, {'fsdp': -1, 'expert': 2}),
    ('[a/*.txt, gs://b/c.jsonl]', Any, ['a/*.txt', 'gs://b/c.jsonl']),
    ('{seqio:wiki: 0.5, b.txt: 2}', Any, {'seqio:wiki': 0.5, 'b.txt': 2}),
    ('[ab]*.txt', Any, '[ab]*.txt'),
  ],
)
def test_values_are_read_as_people_type_them(text, annotation, expected):
  value = convert('KNOB', Typed(text), annotation)
  assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
  ('text', 'annotation'),
  [
    ('1.5', int),
    ('true', int),
    ('many', int),
    ('1', bool),
    ('none', float),
    ('1e999', float),
    ('[1, 2.5]', list[int]),
    ('{fsdp: two}', MeshShape),
    ('[1]', str),
  ],
)
def test_a_wrong_type_is_an_error_that_names_the_knob(text, annotation):
  with pytest.raises(UserError, match='KNOB takes'):
    convert('KNOB', Typed(text), annotation)


def test_a_wrong_choice_offers_the_nearest():
  with pytest.raises(UserError, match='Did you mean bfloat16'):
    convert('KNOB', Typed('bflaot16'), Literal['bfloat16', 'float32'])


def random_value(rng, depth=0):
  makers = [
    lambda: rng.randint(-(10**9), 10**9),
    lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-20, 20),
    lambda: rng.choice([True, False, None]),
    lambda: ''.join(rng.choices(string.printable + 'é漢', k=rng.randint(0, 8))),
    lambda: [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))],
    lambda: {f'k{index}': random_value(rng, depth + 1) for index in range(rng.randint(0, 3))},
  ]
  return rng.choice(makers if depth < 3 else makers[:4])()


def test_any_literal_comes_back_from_its_repr():
  rng = random.Random(0)
  for _ in range(2000):
    value = random_value(rng)
    assert parse(repr(value)) == value


def test_any_text_gives_a_value_of_the_type_or_a_user_error():
  rng = random.Random(1)
  pieces = [*'[]{}(),:\'"\\ .-', '1', '1e4', 'a', 'none', 'true', '\0', 'é', '__import__']
  accepted = 0
  for _ in range(5000):
    text = ''.join(rng.choices(pieces, k=rng.randint(0, 6)))
    kind = rng.choice([int, float, bool, str, list, dict])
    try:
      assert type(convert('KNOB', Typed(text), kind)) is kind
      accepted += 1
    except UserError:
      pass
  assert 100 < accepted < 4000
