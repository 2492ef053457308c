"""The result of a check, and reports of many results: a table, a summary and JUnit XML."""

import collections
import re
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware.topologies import MissingCompiler
from paxml_moe.sweep.compare import Mismatch

_MARKS = {True: 'ok', False: 'FAIL', None: 'not run'}
_ILLEGAL_IN_XML = re.compile(r'[\x00-\x08\x0b-\x1f]')


class CheckResult(NamedTuple):
  experiment: str
  check: str
  passed: bool | None  # None if the check was not run, as for lack of a compiler.
  detail: str

  @property
  def failed(self) -> bool:
    return self.passed is False


def attempt(check: Callable[[], str]) -> tuple[bool | None, str]:
  """Runs a check, and returns whether it passed and its message. An exception is a failure."""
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


def table(results: Sequence[CheckResult]) -> str:
  """A Markdown table of experiments against checks. A dash means that a check does not apply."""
  marks = {(result.experiment, result.check): _MARKS[result.passed] for result in results}
  counts = collections.Counter(name for name, _ in marks)
  # The experiment with the most checks decides the order of the columns.
  checks = dict.fromkeys(check for _, check in sorted(marks, key=lambda key: -counts[key[0]]))
  rows = [['experiment', *checks]]
  rows += [[name, *(marks.get((name, check), '-') for check in checks)] for name in counts]
  widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
  rows.insert(1, ['-' * width for width in widths])
  return '\n'.join(f'| {" | ".join(map(str.ljust, row, widths))} |' for row in rows)


def summary(results: Sequence[CheckResult]) -> str:
  """One experiment's outcome, in a few words."""
  for words, passed in (('FAILED', False), ('not run:', None)):
    if checks := [result.check for result in results if result.passed is passed]:
      return f'{words} {", ".join(checks)}'
  return 'ok'


def junit(results: Sequence[CheckResult]) -> str:
  counts = {
    'tests': str(len(results)),
    'failures': str(sum(result.failed for result in results)),
    'skipped': str(sum(result.passed is None for result in results)),
  }
  suites = ElementTree.Element('testsuites')
  suite = ElementTree.SubElement(suites, 'testsuite', counts, name='sweep')
  for result in results:
    case = ElementTree.SubElement(suite, 'testcase', classname=result.experiment, name=result.check)
    if not result.passed:
      detail = _ILLEGAL_IN_XML.sub('?', result.detail)
      kind = 'failure' if result.failed else 'skipped'
      ElementTree.SubElement(case, kind, message=detail.partition('\n')[0]).text = detail
  ElementTree.indent(suites)
  return ElementTree.tostring(suites, encoding='unicode', xml_declaration=True) + '\n'
