"""Builds a report, for `--mode=report` and for Python."""

import dataclasses
import html
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

from paxml_moe.errors import RunError, UserError
from paxml_moe.report import page, runs
from paxml_moe.report.study import Study
from paxml_moe.storage import Path

Place: TypeAlias = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
  """A report on some runs. A notebook shows it as its page.

  Attributes:
    path: Where the page is written.
    html: The page.
    runs: The last results of each run, as in the JSON of `--mode=report`.
    fits: The scaling law of each series of runs that has one, by the name of the series.
  """

  path: str
  html: str
  runs: list[dict[str, Any]]
  fits: dict[str, dict[str, Any]]

  @classmethod
  def save(cls, places: Sequence[str], output: str, series_by: Sequence[str] | None) -> Self:
    """Reads the runs and writes their page, over whatever is at `output`."""
    study = Study(found := runs.find(places), series_by)
    text, path = page.render(found, study), Path.of(output)
    try:
      path.write(text)
    except OSError as error:
      raise RunError(f'Cannot write {output}: {error.strerror or error}.') from error
    fits = {series.name: series.to_json() for series in study.series if series.law}
    results = [
      run.to_json()
      | {'scaling_law': fits.get(study.name_of(run)), 'left_out_of_fit': study.left_out.get(run)}
      for run in found
    ]
    return cls(str(path), text, results, fits)

  def __repr__(self) -> str:
    return f'Report(path={self.path!r}, runs={len(self.runs)}, fits={list(self.fits)})'

  def _repr_html_(self) -> str:
    # The frame keeps the page's styles and the notebook's apart.
    style = 'width: 100%; height: 900px; border: 0; resize: vertical'
    return (
      f'<iframe sandbox title="Report" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'
    )


def write(
  places: Place | Iterable[Place],
  output: Place | None = None,
  series_by: Sequence[str] | None = None,
) -> Report:
  """Writes an HTML page that compares runs, and fits scaling laws to runs of several sizes.

  Args:
    places: Job folders, folders of them, globs, or runs from `paxml_moe.train`.
    output: The page's file, which must end in .html. By default report.html.
    series_by: Knobs whose values tell the series of a scaling study apart. By default each kind of
      model, optimizer and training data is a series.
  """
  listed = [places] if isinstance(places, str | os.PathLike) else list(places)
  if not listed:
    raise UserError('A report needs at least one job folder.')
  file = os.fspath('report.html' if output is None else output)
  # No file of a job, a model or a corpus has such a name, so none can be overwritten.
  if not file.lower().endswith(('.html', '.htm')):
    raise UserError(f'The name of a report must end in .html, and {file} does not.')
  knobs = [series_by] if isinstance(series_by, str) else series_by
  return Report.save([os.fspath(place) for place in listed], file, knobs)
