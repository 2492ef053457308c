"""Runs stages one after another, each in its own process, and saves every outcome as it comes."""

import contextlib
import dataclasses
import json
import os
import pathlib
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from benchmarks.gpu.files import save
from benchmarks.gpu.machine import ROOT
from paxml_moe.utils.formatting import printable

RESULTS_FILE = 'results.json'
NOT_CHOSEN = 'not chosen'
Status = Literal['passed', 'failed', 'overran', 'unfinished', 'not run']


class BadResult(Exception):
  """A stage exited with status 0, but its result shows a failure."""


@dataclasses.dataclass(frozen=True)
class Stage:
  """A command that writes its result to `--json=FILE`, and exits with 0 if all is well.

  Attributes:
    summarize: Puts the result in a few words, or raises `BadResult`.
    environment: Variables that it gets in place of the runner's.
  """

  name: str
  command: Sequence[str]
  limit_seconds: float
  summarize: Callable[[Any], str]
  environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Outcome:
  """`result` is what the stage wrote, which one that did not pass may have done too."""

  status: Status
  detail: str
  seconds: float | None = None
  result: Any = None


@dataclasses.dataclass(frozen=True)
class Runner:
  """Keeps the results and the logs in `output`, and the stages' own files in `scratch`.

  Attributes:
    deadline: By `time.monotonic`. No stage runs past it.
    header: What the results file holds beside the stages.
    ratios: Compares the stages that have ended, for that file too.
  """

  output: pathlib.Path
  scratch: pathlib.Path
  environment: Mapping[str, str]
  deadline: float
  header: Mapping[str, Any]
  ratios: Callable[[Mapping[str, Outcome]], Mapping[str, float]]

  def run(self, stages: Sequence[Stage], chosen: Collection[str]) -> dict[str, Outcome]:
    outcomes = {
      stage.name: Outcome('not run', 'not reached' if stage.name in chosen else NOT_CHOSEN)
      for stage in stages
    }

    def record(stage: Stage, outcome: Outcome) -> None:
      outcomes[stage.name] = outcome
      found = {name: vars(one) for name, one in outcomes.items()}
      save(
        self.output / RESULTS_FILE,
        {**self.header, 'ratios': self.ratios(outcomes), 'stages': found},
      )

    for stage in (stage for stage in stages if stage.name in chosen):
      record(stage, Outcome('unfinished', 'the benchmark was stopped during this stage'))
      try:
        record(stage, outcome := self._run_stage(stage))
      except KeyboardInterrupt:
        break
      print(f'{stage.name}: {outcome.status}, {outcome.detail}', flush=True)
    return outcomes

  def _run_stage(self, stage: Stage) -> Outcome:
    start = time.monotonic()
    if (limit := min(stage.limit_seconds, self.deadline - start)) <= 0:
      return Outcome('not run', 'the deadline had passed')
    file, log = self.scratch / f'{stage.name}.json', self.output / f'{stage.name}.log'
    try:
      code = self._execute(stage, file, log, limit)
    except OSError as error:
      return Outcome('failed', f'cannot start: {error}')
    seconds, result = time.monotonic() - start, None
    with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
      result = json.loads(file.read_text())

    if code is None:
      cause = 'its limit' if limit == stage.limit_seconds else 'the deadline'
      return Outcome('overran', f'stopped at {cause}, after {limit:.0f} s', seconds, result)
    if code:
      ending = f'signal {-code}' if code < 0 else f'exit status {code}'
      return Outcome('failed', f'{ending}: {_last_line(log)}', seconds, result)
    if result is None:
      return Outcome('failed', 'it wrote no result', seconds)
    try:
      return Outcome('passed', stage.summarize(result), seconds, result)
    except BadResult as error:
      return Outcome('failed', str(error), seconds, result)
    except (LookupError, TypeError) as error:
      return Outcome('failed', f'its result has another form: {error!r}', seconds, result)

  def _execute(
    self, stage: Stage, file: pathlib.Path, log: pathlib.Path, limit: float
  ) -> int | None:
    """The exit status, or None if the time ran out."""
    with log.open('w') as output:
      process = subprocess.Popen(
        [*stage.command, f'--json={file}'],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        cwd=ROOT,
        env={**self.environment, **stage.environment},
        start_new_session=True,
      )
    try:
      return process.wait(limit)
    except subprocess.TimeoutExpired:
      return None
    finally:
      # Ends the stage's worker processes too, or they would hold the GPU during the next stage.
      with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
      process.wait()


def _last_line(log: pathlib.Path) -> str:
  lines = log.read_text(errors='replace').strip().splitlines()
  return printable(lines[-1][:160]) if lines else 'its log is empty'
