"""A job's record of its experts: their use by each dataset, and those that pruning kept."""

import ast
import contextlib
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from paxml_moe.config import relocation
from paxml_moe.config.job import Job
from paxml_moe.errors import UserError, explaining_write_errors
from paxml_moe.jobs import restore
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.model.expert_ranking import ExpertRanking
from paxml_moe.storage import Path
from paxml_moe.utils import nesting

_log = logging.getLogger(__name__)
_KNOB = 'KEEP_EXPERTS'
_EXTENSIONS = re.compile(r'(\.[a-z]\w{0,6}){1,2}$')  # As in .jsonl.gz


def save(folder: JobFolder, use: Mapping[str, Any], job: Job) -> Path:
  """Writes one dataset's result of `expert_use.measure` to experts/NAME.json. For process 0.

  It replaces an earlier result for the same data, unless that is the job's own KEEP_EXPERTS.
  """
  last = _EXTENSIONS.sub('', use['data'].rstrip('/').rpartition('/')[2])
  stem = re.sub(r'[^\w.-]+', '_', last)[:100].strip('_.') or 'data'
  home, pruned_by = folder.owner.path / 'experts', getattr(job.experiment, _KNOB, None)
  pruned_by = pruned_by.get('file') if isinstance(pruned_by, Mapping) else pruned_by

  def is_free(path: Path) -> bool:
    if pruned_by and path == Path.of(pruned_by):
      return False
    with contextlib.suppress(ValueError, TypeError, KeyError):
      return not path.exists() or _same(nesting.parse_json(path.read_bytes())['data'], use['data'])
    return False

  names = itertools.chain([stem], (f'{stem}-{number}' for number in itertools.count(2)))
  with explaining_write_errors(home):
    path = next(filter(is_free, (home / f'{name}.json' for name in names)))
    home.make_dir()
    path.replace(json.dumps(use) + '\n')
  return path


def as_begun(job: Job, place: Path) -> Job:
  """The job with the content of KEEP_EXPERTS in place of its file, for checkpoints to record.

  A job that has begun takes it from its checkpoint. So under LoRA, which loads the base again at
  every launch, the same experts are kept whatever has become of the file.
  """
  if _KNOB not in job.knobs_in_use or (use := getattr(job.experiment, _KNOB)) is None:
    return job
  if (record := restore.peek_record(place)) is None:
    return job.with_derived({_KNOB: dataclasses.asdict(ExpertRanking.of(use))})
  if not isinstance(begun := ast.literal_eval(record.settings.get(_KNOB, 'None')), dict):
    return job
  with contextlib.suppress(UserError):
    if (now := ExpertRanking.of(use)).ranking != ExpertRanking.of(begun).ranking:
      _log.warning(
        'This job keeps the experts that it began with, and %s now ranks them differently. To '
        'prune by that, give a new --job_log_dir.',
        now,
      )
  return job.with_derived({_KNOB: begun})


def _same(first: str, second: str) -> bool:
  return relocation.absolute(first) == relocation.absolute(second)
