"""The peak resident memory of importing, saving and exporting, on a CPU.

python -m benchmarks.host_memory              # Two generated models, of 2 and of 20 equal layers.
python -m benchmarks.host_memory MODEL...     # Published models.

On a CPU the weights are in host memory too, so each peak is shown beside the weights that have to
be resident. What streams shows the same excess for both generated models.
"""

import concurrent.futures
import json
import multiprocessing
import os
import pathlib
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import launching

_CONFIG = {
  'model_type': 'granitemoe',
  'vocab_size': 1024,
  'hidden_size': 512,
  'intermediate_size': 1024,
  'num_attention_heads': 8,
  'num_key_value_heads': 8,
  'num_local_experts': 16,
  'num_experts_per_tok': 2,
}
_LORA = {'LORA_RANK': 8, 'FROZEN_DTYPE': 'bfloat16'}
_Row = tuple[str, int, int, float]  # What is measured, its resident bytes, peak bytes and seconds.


def generate(folder: pathlib.Path, layers: int) -> str:
  (folder / 'config.json').write_text(json.dumps(_CONFIG | {'num_hidden_layers': layers}))
  flags = '--mode=export', '--output=model', '--output_dtype=bfloat16'
  launching.launch(folder, 'config.json', *flags)
  return str(folder / 'model')


def import_and_save(model: str, job_folder: str, knobs: dict[str, Any]) -> list[_Row]:
  """Saves the imported weights as a checkpoint with no optimizer, on a host with no room for it."""
  os.environ['PAXML_MOE_SAVE_GB'] = '0.01'
  import jax

  from paxml_moe.config.identity import model_identity
  from paxml_moe.config.job import Job, Overrides
  from paxml_moe.experiments.huggingface.experiment import HuggingFace
  from paxml_moe.jobs.checkpoint import Record
  from paxml_moe.jobs.folder import JobFolder
  from paxml_moe.jobs.saver import Saver
  from paxml_moe.training.step.state import TrainState

  def row(name: str, began: float) -> _Row:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return name, sum(weight.nbytes for weight in weights.values()), peak, time.time() - began

  overrides = Overrides.of({'HF_MODEL': model, **knobs})
  job = Job.create(HuggingFace, overrides, False, 1)
  program, began = job.program(jax.devices()[:1]), time.time()
  weights = jax.block_until_ready(program.initial_weights())
  imported = row('import', began)
  pathlib.Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
  began, record = time.time(), Record(model_identity(job.config.task.model), {}, job.settings(), 1)
  with (folder := JobFolder(job_folder)).locked(), Saver(folder, job.task.train) as saver:
    state = TrainState(jax.numpy.int32(1), weights, (), None)
    saver.save(state, record, program.blueprint.base_paths)
  return [imported, row('save and read back', began)]


def measure(folder: pathlib.Path, model: str) -> Iterator[_Row]:
  def save(job: str, **knobs: Any) -> list[_Row]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
      return pool.submit(import_and_save, model, str(folder / job), knobs).result()

  def export(name: str, resident: int, *flags: str, **knobs: Any) -> _Row:
    began = time.time()
    peak, _ = launching.launch(folder, model, '--mode=export', '--output=out', *flags, **knobs)
    seconds = time.time() - began
    shutil.rmtree(folder / 'out')
    return name, resident, peak, seconds

  yield from (rows := save('full'))
  yield export('export of that checkpoint', rows[0][1], '--job_log_dir=full')
  yield export('export, untrained', 0)
  save('lora', **_LORA)
  yield export('export of a merged LoRA', 0, '--job_log_dir=lora', **_LORA)
  yield export('export of its adapters', 0, '--job_log_dir=lora', '--adapter', **_LORA)


def main() -> None:
  for model in sys.argv[1:] or [2, 20]:
    with tempfile.TemporaryDirectory() as name:
      folder = pathlib.Path(name)
      source = generate(folder, model) if isinstance(model, int) else model
      rows = list(measure(folder, source))
    print(f'\n| {model}{" layers" * isinstance(model, int)} | Resident GB | Peak GB | Seconds |')
    print('|---|--:|--:|--:|')
    for what, resident, peak, seconds in rows:
      print(f'| {what} | {resident / 1e9:.2f} | {peak / 1e9:.2f} | {seconds:.0f} |', flush=True)


if __name__ == '__main__':
  main()
