"""Runs the launcher in a process of its own, on a published model."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

SMOL = 'HuggingFaceTB/SmolLM2-135M-Instruct'
GRANITE = 'ibm-granite/granite-3.1-1b-a400m-instruct'


class Ended(NamedTuple):
  peak_bytes: int  # Peak resident memory.
  result: Any


def start(folder: pathlib.Path, model: str, *flags: str, **knobs: Any) -> subprocess.Popen:
  """Its job folder is `folder`/job, unless a flag names another."""
  command = [sys.executable, '-m', 'paxml_moe', '--exp=HuggingFace', f'--fdl.HF_MODEL={model}']
  command += ['--job_log_dir=job', '--json=result.json', '--noenable_summary_writer', *flags]
  command += [f'--fdl.{name}={value}' for name, value in knobs.items()]
  return subprocess.Popen(command, cwd=folder, stdout=sys.stderr)


def launch(folder: pathlib.Path, model: str, *flags: str, **knobs: Any) -> Ended:
  process = start(folder, model, *flags, **knobs)
  _, status, usage = os.wait4(process.pid, 0)
  if status:
    sys.exit(f'{process.args} failed.')
  return Ended(usage.ru_maxrss * 1024, json.loads((folder / 'result.json').read_text()))


def compile_step(config: dict[str, Any], **knobs: Any) -> dict[str, Any]:
  """The result of `--mode=compile`, for the model of a Hugging Face config."""
  with tempfile.TemporaryDirectory() as name:
    (file := pathlib.Path(name) / 'config.json').write_text(json.dumps(config))
    return launch(file.parent, file.name, '--mode=compile', **knobs).result
