"""A model in Python, as `paxml_moe.load` returns it."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paxml_moe.api import arguments, opening, scores
from paxml_moe.api.calls import from_python
from paxml_moe.api.inputs import encoded, listed
from paxml_moe.api.weights import NamedWeights
from paxml_moe.base_task import Decode
from paxml_moe.config import knobs as knobs_lib
from paxml_moe.config import values
from paxml_moe.config.job import Overrides
from paxml_moe.data.inputs import PackedInput
from paxml_moe.data.records import Example
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError, check_choice, check_range
from paxml_moe.experiments.training import LanguageModelExperiment
from paxml_moe.hf.export_weights import ExportWeights
from paxml_moe.inference import sampling
from paxml_moe.inference.expert_use import Survey
from paxml_moe.inference.scoring import Scorer
from paxml_moe.jobs import given_data, restore, snapshot
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import flags, outputs
from paxml_moe.launcher.launch import WeightsAtStep
from paxml_moe.launcher.modes import decode, export
from paxml_moe.launcher.modes import eval as eval_mode
from paxml_moe.launcher.modes import experts as experts_mode
from paxml_moe.storage import Path

_log = logging.getLogger(__name__)
Place = str | os.PathLike[str]
_SAMPLING_FIELDS = {'MAX_DECODE_STEPS': 'max_steps'}
_SAMPLING_FIELDS |= {knob: knob.lower() for knob in ('TEMPERATURE', 'TOP_K', 'TOP_P', 'SEED')}
_SAMPLING_FIELDS |= {'STOP_TOKENS': 'stop_tokens'}


class Model:
  """A model with its weights and tokenizer. Each method compiles on its first call.

  Where a method takes `inputs`, that is a text, a chat as a list of messages, a list of token ids,
  or a record as in a data file. For a list or a `datasets.Dataset` of these, it returns a list.
  """

  def __init__(
    self,
    opener: Callable[[], tuple[opening.LaunchOnMesh, WeightsAtStep]],
    trust_code: bool = False,
    scratch: 'Scratch | None' = None,
  ) -> None:
    self._opener, self._trust_code, self._scratch = opener, trust_code, scratch or Scratch()
    self._samplers: dict[str, sampling.Sampler] = {}
    self._sampled = 0

  @property
  def weights(self) -> NamedWeights:
    """The weights by name. `model.weights[name] = array` edits one."""
    return self._opened[1]

  @property
  def step(self) -> int | None:
    """The step of the checkpoint. None for a published model."""
    return self._opened[2]

  @property
  def tokenizer(self) -> Tokenizer | None:
    with self._call():
      return self._launch.tokenizer

  def sample(self, inputs: Any, **knobs: Any) -> Any:
    """The text that continues each input, or the reply to a chat. Token ids are continued by ids.

    `knobs` are those of sampling, such as TEMPERATURE and MAX_DECODE_STEPS. Each call draws new
    samples, unless it gives a SEED.
    """
    with self._call():
      items, is_one = listed(inputs)
      prompts, sampler = encoded(self._launch, items, 'prompt'), self._sampler(knobs)
      rollouts = sampler(self.weights.stored, prompts, 0 if 'SEED' in knobs else self._sampled)
      self._sampled += len(prompts) * ('SEED' not in knobs)
      texts = list(map(self._continuation, map(arguments.as_record, items), prompts, rollouts))
      return texts[0] if is_one else texts

  def chat(self, messages: str | Sequence[Mapping[str, Any]], **knobs: Any) -> str:
    """The reply to a user's message, or to a whole conversation. `knobs` are as for `sample`."""
    with self._call():
      if not (self.tokenizer and self.tokenizer.has_chat_template):
        raise UserError('This model has no chat template. To continue a text, call sample().')
      chat = [{'role': 'user', 'content': messages}] if isinstance(messages, str) else messages
      if not (len(chat) and all(isinstance(message, Mapping) for message in chat)):
        raise UserError('chat() takes one text or one list of messages. sample() takes many chats.')
      return self.sample([list(chat)], **knobs)[0]

  def score(self, inputs: Any) -> Any:
    """The `Score` of each input: its log-probability, and the experts that its tokens visit."""
    with self._call():
      items, is_one = listed(inputs)
      examples, program = encoded(self._launch, items, 'score'), self._launch.program
      found = scores.of_examples(program, self._scorer, self.weights.stored, examples)
      return found[0] if is_one else found

  def evaluate(self, data: Any = None) -> dict[str, Any]:
    """`eval_loss` and the other metrics on `data`, given as TRAIN_DATA is, or on the job's own."""
    with self._call():
      launch = self._evaluating
      held_out = eval_mode.evaluation_input(launch) if data is None else self._input(launch, data)
      if held_out and not launch.job.task.rollouts:
        held_out = self._in_fitting_batches(held_out)
      weights = self._frozen_weights | self.weights.stored
      return eval_mode.evaluator(launch, held_out)(WeightsAtStep(weights, self.step))

  def experts(self, data: Any, *, tokens: int | None = None, save: bool = False) -> dict[str, Any]:
    """Each expert's `load` and mean routing `weight` on some data, as KEEP_EXPERTS takes them.

    Args:
      data: Given as TRAIN_DATA is, or a dict from names to several such data sets.
      tokens: Ends each data set after the batch that reaches this many tokens.
      save: Also writes the results to the model's job folder, for its report.
    """
    with self._call():
      check_range('tokens', tokens, above=0)
      if save and (self._launch.starts_afresh or self.weights.edited):
        raise UserError('These weights are in no job folder. Call save() first, and load that.')
      if save and arguments.is_in_memory(data):
        raise UserError("To be saved, records need a name, as in experts({'code': records}).")
      data = {'records': data} if arguments.is_in_memory(data) else data
      if is_named := isinstance(data, Mapping) and not arguments.is_mixture(data):
        parts = [arguments.as_named_data(name, one, self._scratch) for name, one in data.items()]
        if any(isinstance(part, list | tuple | dict) for part in parts):
          raise UserError('Each data set that has a name must be one path, one glob, or records.')
      else:
        parts = arguments.as_named_data('The data', data, self._scratch)
      survey = Survey(self._launch.program, experts_mode.input_of(self._launch, parts), tokens)
      result = survey(self.weights.stored, self.step)
      if is_named:
        result['data'] = ', '.join(data)
        for name, use in zip(data, result['inputs'], strict=True):
          use['data'] = name
      if save:
        experts_mode.save(self._launch, result)
      return result

  def save(self, job_log_dir: Place) -> str:
    """Writes a job folder for `load`, INIT_FROM and the launcher's modes, and returns its path."""
    with self._call():
      folder = JobFolder(os.fspath(job_log_dir))
      if folder.path.is_file() or folder.path.children() or folder.owner.has_job:
        raise UserError(f'{folder.path} is not empty. Name a new folder.')
      # A teacher or a reference is saved too, so that the folder can be evaluated.
      launch = self._evaluating if self._frozen_weights else self._launch
      job, weights = launch.job, self._frozen_weights | self.weights.stored
      if own_data := given_data.renamed(job.overrides.knobs, folder):
        for home in given_data.homes(job.overrides.knobs):
          processes.from_leader(functools.partial(given_data.copy, home, folder))
        job = job.with_knobs(own_data)
      step, is_edited = self.step or 0, self._has_edited_base
      snapshot.save(
        job, launch.program, weights, folder, launch.input, step, is_base_edited=is_edited
      )
      return str(folder.path)

  def export(
    self,
    folder: Place,
    *,
    dtype: str | None = None,
    adapter: bool = False,
    adapter_for: str | None = None,
  ) -> dict[str, Any]:
    """Writes a folder that transformers loads, or with `adapter`, the LoRA adapters for PEFT."""
    with self._call():
      if adapter and self._has_edited_base:
        raise UserError('The base model was edited, and adapter=True would leave that out.')
      given = {'output_dtype': dtype, 'adapter': adapter, 'adapter_for': adapter_for}
      asked = flags.of_call('export', Overrides(), exp='', output=os.fspath(folder), **given)
      outputs.check_overwrites(asked)
      return export.write(self._launch, asked, self._weights_to_export)

  def as_place(self) -> str:
    """The path that stands for this model in an argument such as INIT_FROM."""
    raise UserError('A loaded model is no path. Give the path that its save() returns.')

  def __repr__(self) -> str:
    step = '' if self.step is None else f', at step {self.step}'
    count = self._launch.program.blueprint.parameters
    return f'Model({self._launch.job.name}, {count:,} parameters{step})'

  def _call(self) -> contextlib.AbstractContextManager[None]:
    return from_python(trust_code=self._trust_code)

  @functools.cached_property
  def _opened(self) -> tuple[opening.LaunchOnMesh, NamedWeights, int | None]:
    with self._call():
      launch, (stored, step) = self._opener()
    del self._opener  # It may hold arrays that edits replace.
    return launch, NamedWeights(launch.program.blueprint, stored), step

  @property
  def _launch(self) -> opening.LaunchOnMesh:
    return self._opened[0]

  @functools.cached_property
  def _scorer(self) -> Scorer:
    return Scorer(self._launch.program)

  @functools.cached_property
  def _evaluating(self) -> opening.LaunchOnMesh:
    """Unlike the model's own launch, this one has the objective's teacher or reference."""
    return self._launch.for_mode('eval')

  @functools.cached_property
  def _frozen_weights(self) -> dict[str, Any]:
    launch = self._evaluating
    loaded = launch.weights().weights if launch.job.task.frozen_models else {}
    return {path: weight for path, weight in loaded.items() if path not in self.weights.stored}

  @property
  def _has_edited_base(self) -> bool:
    """Whether a LoRA base was edited, now or before the checkpoint was saved."""
    launch = self._launch
    record = None if launch.starts_afresh else restore.peek_record(launch.folder.path)
    is_now = not self.weights.edited.isdisjoint(launch.program.blueprint.base_paths)
    return is_now or bool(record and record.is_base_edited)

  def _input(self, launch: opening.LaunchOnMesh, data: Any) -> PackedInput:
    named = arguments.as_named_data('The data', data, self._scratch)
    like = launch.job.eval_input or launch.job.train_input
    return dataclasses.replace(
      like, data=named, is_training=False, eval_split=None, num_epochs=None
    )

  def _in_fitting_batches(self, data: PackedInput) -> PackedInput:
    """The job's batches may be for many more devices than these."""
    program, devices = self._launch.program, len(self._launch.devices)
    rows = min(-(-data.batch_size // devices) * devices, program.batch_size)
    return dataclasses.replace(data, batch_size=rows)

  def _sampler(self, knobs: Mapping[str, Any]) -> sampling.Sampler:
    fields = {}
    for knob, value in knobs.items():
      check_choice('knob of sampling', knob, _SAMPLING_FIELDS)
      kind = knobs_lib.type_of(LanguageModelExperiment, knob)
      fields[_SAMPLING_FIELDS[knob]] = values.convert(knob, arguments.plain(value), kind)
    settings: Decode = dataclasses.replace(self._launch.program.task.decode, **fields)
    if (key := repr(settings)) not in self._samplers:
      self._samplers[key] = decode.sampler_of(self._launch, settings)
    return self._samplers[key]

  def _continuation(self, record: Mapping[str, Any], prompt: Example, rollout: Example) -> Any:
    tokenizer, new = self._launch.tokenizer, rollout.input_ids[len(prompt.input_ids) :].tolist()
    if tokenizer is None or 'input_ids' in record:
      return new
    if prompt.is_running_text or not tokenizer.has_chat_template:
      # Some tokenizers drop the space that a text begins with, so the prompt is decoded too.
      whole, start = map(tokenizer.decode, (rollout.input_ids, prompt.input_ids))
      return whole.removeprefix(start) if whole.startswith(start) else tokenizer.decode(new)
    if new[-1] not in sampling.stop_tokens(self._launch.program.task.decode, tokenizer):
      _log.warning('A reply was cut off after %d tokens. Raise MAX_DECODE_STEPS.', len(new))
    return tokenizer.reply_text(new)

  def _weights_to_export(self, needed: ExportWeights) -> WeightsAtStep:
    blueprint, stored = self._launch.program.blueprint, self.weights.stored
    step = self.step or 0 if self.weights.edited else self.step
    if not (blueprint.adapters and self.weights.edited.isdisjoint(blueprint.base_paths)):
      return WeightsAtStep(stored, step)
    # Adapters are merged onto the base as it was before any rounding.
    exact = self._launch.weights(needed.saved, needed.initial).weights
    own = stored.keys() - blueprint.base_paths
    return WeightsAtStep(exact | {path: stored[path] for path in own}, step)


class Scratch:
  """A temporary folder for data in memory, made on the first call and removed with its model."""

  def __call__(self) -> Path:
    return Path.of(self._folder.name)

  @functools.cached_property
  def _folder(self) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix='paxml_moe_')
