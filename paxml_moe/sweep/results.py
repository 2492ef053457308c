"""A check's outcome, and the forms in which a sweep's outcomes are shown."""

import dataclasses
import re
import traceback
from collections.abc import Callable, Sequence
from xml.etree import ElementTree

from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware.topologies import MissingCompiler
from paxml_moe.sweep.compare import Mismatch

_MARKS = {True: 'ok', False: 'FAIL', None: 'not run'}


@dataclasses.dataclass(frozen=True)
class Result:
  experiment: str
  check: str
  passed: bool | None  # None for a check that was not run, for want of its compiler.
  detail: str

  @property
  def failed(self) -> bool:
    return self.passed is False


def attempt(check: Callable[[], str]) -> tuple[bool | None, str]:
  """Whether a check passes, and its detail. A crash is a failure like any other."""
  try:
    return True, check()
  except MissingCompiler as error:
    return None, f'Not run. {error}'
  except (Exception, SystemExit) as error:
    return False, explain(error)


def explain(error: BaseException) -> str:
  if isinstance(error, Mismatch | UserError | RunError):
    return str(error)
  return ''.join(traceback.format_exception(error, limit=-4))


def results_of(experiment: type, *checks: Callable[[], str]) -> list[Result]:
  return [Result(experiment.__name__, check.__name__, *attempt(check)) for check in checks]


def table(results: Sequence[Result]) -> str:
  """Experiments by checks, in Markdown. A dash is a check that does not apply."""
  marks = {(one.experiment, one.check): _MARKS[one.passed] for one in results}
  by_count = sorted(results, key=lambda one: -sum(name == one.experiment for name, _ in marks))
  checks = list(dict.fromkeys(one.check for one in by_count))
  rows = [['experiment', *checks]] + [
    [name, *(marks.get((name, check), '-') for check in checks)]
    for name in dict.fromkeys(one.experiment for one in results)
  ]
  widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
  rows.insert(1, ['-' * width for width in widths])
  return '\n'.join(f'| {" | ".join(map(str.ljust, row, widths))} |' for row in rows)


def summary(results: Sequence[Result]) -> str:
  """One experiment's outcome, in a few words."""
  for words, passed in (('FAILED', False), ('not run:', None)):
    if checks := [one.check for one in results if one.passed is passed]:
      return f'{words} {", ".join(checks)}'
  return 'ok'


def junit(results: Sequence[Result]) -> str:
  counts = {
    'tests': str(len(results)),
    'failures': str(sum(one.failed for one in results)),
    'skipped': str(sum(one.passed is None for one in results)),
  }
  suites = ElementTree.Element('testsuites')
  suite = ElementTree.SubElement(suites, 'testsuite', counts, name='sweep')
  for one in results:
    case = ElementTree.SubElement(suite, 'testcase', classname=one.experiment, name=one.check)
    if not one.passed:
      detail = re.sub(r'[\x00-\x08\x0b-\x1f]', '?', one.detail)  # XML cannot hold these.
      kind = 'failure' if one.failed else 'skipped'
      ElementTree.SubElement(case, kind, message=detail.partition('\n')[0]).text = detail
  ElementTree.indent(suites)
  return ElementTree.tostring(suites, encoding='unicode', xml_declaration=True) + '\n'
