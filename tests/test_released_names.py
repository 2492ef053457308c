"""Every public name of a release is still there, and still takes what it took."""

import functools
import importlib
import pathlib

import pytest

from tests.public_interface import parameters_of

RELEASES = sorted(pathlib.Path(__file__).with_name('released').glob('*.txt'))


def still_takes(old, new):
  positional = [[one.rstrip('=') for one in side if one[0] != '*'] for side in (old, new)]
  optional = [{one.strip('*=') for one in side if one[-1] == '='} for side in (old, new)]
  names = [{one.strip('*=') for one in side} for side in (old, new)]
  is_in_order = positional[1][: len(positional[0])] == positional[0]
  return is_in_order and names[0] <= names[1] and optional[0] | names[1] - names[0] <= optional[1]


@pytest.mark.parametrize(
  'new', [['x'], ['y', 'x='], ['x', 'y'], ['x', '*y='], ['x', 'y=', 'z'], ['x', 'z=', 'y=']]
)
def test_a_change_that_would_break_a_call_is_noticed(new):
  assert still_takes(['x', 'y='], ['x', 'y=', 'z=']) and not still_takes(['x', 'y='], new)


@pytest.mark.parametrize('release', RELEASES, ids=lambda file: file.stem)
def test_a_releases_names_and_signatures_hold(release):
  broken = []
  for name, *old in map(str.split, release.read_text().splitlines()):
    module, _, path = name.partition(':')
    thing = functools.reduce(
      getattr, path.split('.'), importlib.import_module(f'paxml_moe.{module}')
    )
    broken += [] if still_takes(old, parameters_of(thing)) else [name]
  assert broken == []
