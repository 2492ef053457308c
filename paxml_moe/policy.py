"""Sampling, scoring and updating in one process, for reinforcement learning."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import trust
from paxml_moe.config.job import Job, Overrides
from paxml_moe.data import fields, records
from paxml_moe.data.records import Example
from paxml_moe.errors import UserError
from paxml_moe.hardware import platforms
from paxml_moe.inference import scoring
from paxml_moe.inference.sampling import Prompts, Sampler
from paxml_moe.jobs import snapshot
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.program.initial_weights import check_lora_base
from paxml_moe.training.loop import feed
from paxml_moe.training.step import step_metrics

__all__ = ['Example', 'Policy']


class Policy:
  """An experiment's model and optimizer. Each method compiles only on its first call.

  Args:
    experiment: Gives the model, the optimizer and the loss for `update`. Its data is not read.
    overrides: Knobs and config paths, as on the command line.
    sampler_overrides: Further overrides for sampling alone, such as `{'FPROP_DTYPE': 'bfloat16'}`.
    mini: Shrinks the model as `--mini` does, but runs on the real devices.
    trust_code: Imports the code of a TEACHER's job folder even if someone else launched that job.
  """

  def __init__(
    self,
    experiment: type[BaseExperiment],
    overrides: Mapping[str, Any] = {},
    sampler_overrides: Mapping[str, Any] = {},
    mini: bool = False,
    trust_code: bool = False,
  ) -> None:
    def job_with(settings: Mapping[str, Any]) -> Job:
      with trust.granted(trust_code):
        return Job.create(experiment, Overrides.of(settings), mini)

    devices = platforms.start_devices()
    self._job = job_with(overrides)
    self._job.log_warnings()
    self._program = self._sampling = program = self._job.program(devices)
    if not mini:
      check_lora_base(program)
    if program.auto_policy:
      program.auto_policy.samples = True
    if sampler_overrides:
      self._sampling = job_with({**overrides, **sampler_overrides}).program(devices)
    for distinct in dict.fromkeys([program, self._sampling]):
      distinct.log_kernels()
      distinct.verify_kernels()
      distinct.verify_collectives()
    self.tokenizer = self._job.train_input.load_tokenizer()
    self._longest_prompt = program.seq_len + 1 - self._sampling.task.decode.max_steps
    self._sampler = Sampler(
      self._sampling, self.tokenizer, (program.batch_size, self._longest_prompt)
    )
    self._scorer = scoring.Scorer(program, program.batch_size)
    self._state = program.new_state(program.initial_weights())
    self._sampled = self._skipped = 0
    self._compiled_step = functools.cache(program.compile)

  @property
  def step(self) -> int:
    return int(self._state.step)

  def sample(self, prompts: Prompts) -> list[Example]:
    """A rollout for each text, list of ids or chat, with `loss_mask`, `logprobs` and routes."""
    ids = self._sampler.encoded(prompts)
    if (longest := max((len(one.input_ids) for one in ids), default=0)) > self._longest_prompt:
      raise UserError(f'A prompt of {longest} tokens and MAX_DECODE_STEPS more exceed MAX_SEQ_LEN.')
    weights = jax.device_put(self._state.weights, self._sampling.shardings.weights)
    rollouts = self._sampler(weights, ids, first_index=self._sampled)
    self._sampled += len(ids)
    return rollouts

  def score(self, examples: Sequence[Example]) -> list[Example]:
    """The examples with `logprobs` and `routed_experts` under the current weights.

    An example that already has `routed_experts` is forced to use those experts.
    """
    examples = list(map(self._checked, examples))
    rows = scoring.stack_examples(examples, self._program.seq_len + 1)
    logprobs, routes = self._scorer(self._state.weights, **rows)
    temperatures, tempered = np.zeros(rows['input_ids'].shape, np.float32), logprobs
    for row, example in zip(temperatures, examples, strict=True):
      if example.sampling_temperature is not None:
        row[: len(example.input_ids)] = example.sampling_temperature
    if temperatures.any():
      tempered = self._scorer(self._state.weights, **rows, temperatures=temperatures).logprobs
    # The first token of a sequence has no log-probability, and gets 0.
    logprobs, tempered = np.pad([logprobs, tempered], [(0, 0), (0, 0), (1, 0)])
    for row, example in enumerate(examples):
      own = row, slice(len(example.input_ids))
      examples[row] = example._replace(
        logprobs=logprobs[own],
        tempered_logprobs=None if example.sampling_temperature is None else tempered[own],
        routed_experts=None if routes is None else routes[own],
      )
    return examples

  def update(self, examples: Sequence[Example]) -> dict[str, Any]:
    """One optimizer step on all the examples. Returns the metrics of `metrics.jsonl`."""
    program, examples = self._program, list(map(self._with_extras, examples))
    if program.limits.pairs:
      raise UserError('Preference pairs are learnt from files, by the launcher.')
    given = frozenset(
      field
      for field, name in records.BATCH_FIELDS.items()
      if any(getattr(example, name) is not None for example in examples)
    )
    batch = feed.put_examples(program, self._packed(examples), given)
    scalars = program.step_scalars(self._state)
    self._state, report = self._compiled_step(given)(self._state, batch, scalars)
    self._skipped += not report.applied
    found = step_metrics.of_step(jax.device_get(report), program.blueprint)[0]
    return {'step': self.step, **found, 'skipped_steps': self._skipped}

  def save(self, job_log_dir: str | os.PathLike[str]) -> None:
    """Writes a checkpoint for `score`, `decode`, `export` and `INIT_FROM`."""
    job, state, folder = self._job, self._state, JobFolder(job_log_dir)
    rest = self.step, state.optimizer, self._skipped
    snapshot.save(job, self._program, state.weights, folder, job.train_input, *rest)

  def _checked(self, example: Example) -> Example:
    """Validates the example in the same way as a record of a data file."""
    record = {
      name: np.asarray(value).tolist()
      for name, value in example._asdict().items()
      if value is not None and name not in ('is_running_text', 'extras')
    }
    checked = fields.tokenized_example(record, self._program.blueprint.limits, None)
    if len(checked.input_ids) > self._program.seq_len + 1:
      raise UserError(f'An example of {len(checked.input_ids)} tokens exceeds MAX_SEQ_LEN.')
    return checked._replace(extras=example.extras)

  def _with_extras(self, example: Example) -> Example:
    given = {records.field_key(name): value for name, value in (example.extras or {}).items()}
    checked = self._checked(example)
    return checked._replace(extras=fields.extras(given, self._program.limits.extra_fields, checked))

  def _packed(self, examples: Sequence[Example]) -> list[list[Example]]:
    """Packs the examples into a batch's sequences: longest first, each into the emptiest one."""
    rows: list[list[Example]] = [[] for _ in range(self._program.batch_size)]
    used = np.zeros(len(rows), int)
    for example in sorted(examples, key=lambda example: -len(example.input_ids)):
      rows[emptiest := used.argmin()].append(example)
      used[emptiest] += len(example.input_ids) - 1
    if used.max() > self._program.seq_len:
      raise UserError(f'{len(examples)} examples do not fit one batch. Raise GLOBAL_BATCH_SIZE.')
    return rows
