"""SeqIO tasks and mixtures, and Hugging Face datasets. Their libraries load on first use."""

import functools
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from paxml_moe import errors, storage
from paxml_moe.data import files, folders, parsing, records
from paxml_moe.data.sources import base, indexed_files

_SHUFFLE_BUFFER = 1000


class _SplitStream(base.StreamSource):
  """A dataset with named splits, given as `library:dataset` or `library:dataset@split`."""

  is_finite = True

  def __init__(self, name: str, is_training: bool) -> None:
    self.name, self._is_training = name, is_training
    self._dataset, _, self._named_split = name.partition(':')[2].partition('@')

  def _choose_split(self, splits: Collection[str]) -> str:
    usual = ('train',) if self._is_training else folders.HELD_OUT_SPLITS
    wanted = (self._named_split,) if self._named_split else usual
    for split in wanted:
      if split in splits:
        return split
    if len(splits) == 1 and not self._named_split:
      (only,) = splits
      records.notify(f'{self.name} has no {usual[0]} split, so its only split, {only}, is used.')
      return only
    raise errors.UserError(
      f'{self.name} has no {wanted[0]} split. Name one as {self.name.partition("@")[0]}@SPLIT. '
      f'{errors.suggest(wanted[0], splits)}'
    )


class SeqioSource(_SplitStream):
  """A registered task or mixture, with its own vocabulary. `inputs` is a prompt without loss."""

  def __init__(self, name: str, is_training: bool, seq_len: int) -> None:
    super().__init__(name, is_training)
    self._provider, self._seq_len = self._find_provider(), seq_len
    self.is_finite = not hasattr(self._provider, 'tasks')
    tasks = [self._provider] if self.is_finite else self._provider.tasks
    self._split = self._choose_split({split for task in tasks for split in task.splits})
    self._tasks = [task for task in tasks if self._split in task.splits]
    features = self._provider.output_features
    if 'targets' not in features and len(features) > 1:
      raise errors.UserError(f"{name} needs an output feature 'targets', but has {list(features)}.")
    self._target = 'targets' if 'targets' in features else next(iter(features))
    self._vocab_size = features[self._target].vocabulary.vocab_size

  def fingerprint(self) -> str:
    tasks = ', '.join(task.name for task in self._tasks)
    return f'{self.name}: {self._split} of {tasks}; vocabulary of {self._vocab_size}'

  def open(self, parser: parsing.Parser) -> base.Corpus:
    if parser.tokenizer and parser.tokenizer.vocab_size != self._vocab_size:
      records.notify(
        f'{self.name} is tokenized by its own vocabulary, which is not TOKENIZER '
        f'({parser.tokenizer.name}).'
      )
    return super().open(parser)

  def read(self, seed: int | None) -> Iterator[dict[str, Any]]:
    import tensorflow as tf

    with errors.prefixed(f'Cannot read {self.name}:', tf.errors.OpError, ValueError):
      # A mixture samples its tasks without end. One pass over it reads each task in turn.
      for provider in self._tasks if seed is None else [self._provider]:
        for features in self._tf_dataset(provider, seed).as_numpy_iterator():
          yield self._record(features)

  def _find_provider(self) -> Any:
    with errors.prefixed(f'{self.name} needs `pip install seqio tensorflow`:', ModuleNotFoundError):
      from paxml_moe.data.sources.seqio_tasks import seqio

    names = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if self._dataset not in names:
      raise errors.UserError(
        f'No SeqIO task or mixture is named {self._dataset!r}. Register it in the file of your '
        f'experiment. {errors.suggest(self._dataset, names)}'
      )
    return seqio.get_mixture_or_task(self._dataset)

  def _tf_dataset(self, provider: Any, seed: int | None) -> Any:
    def shuffled(lengths: dict[str, int] | None) -> Any:
      dataset = functools.partial(
        provider.get_dataset,
        sequence_length=lengths,
        split=self._split,
        num_epochs=None if hasattr(provider, 'tasks') else 1,
        trim_output_features=False,
      )
      try:
        return dataset(shuffle=seed is not None, seed=seed or 0)
      except ValueError:  # The task's source takes no seed, or forbids shuffling.
        in_order = dataset(shuffle=False, seed=None)
        return in_order if seed is None else in_order.shuffle(_SHUFFLE_BUFFER, seed=seed)

    try:
      return shuffled(None)  # With no length to trim to, the packer splits what is too long.
    except TypeError:  # One of the task's preprocessors needs the sequence length.
      return shuffled(dict.fromkeys(provider.output_features, self._seq_len))

  def _record(self, features: dict[str, np.ndarray]) -> dict[str, Any]:
    targets = features[self._target]
    if self._target == 'inputs' or 'inputs' not in self._provider.output_features:
      return {'input_ids': targets}
    ids = np.concatenate([features['inputs'], targets])
    return {'input_ids': ids, 'loss_mask': np.arange(len(ids)) >= len(features['inputs'])}


class HuggingFaceSource(_SplitStream):
  """A dataset on the hub or in a folder, streamed. A configuration follows a colon."""

  def __init__(self, name: str, is_training: bool) -> None:
    super().__init__(name, is_training)
    path, _, self._configuration = self._dataset.partition(':')
    self._path = os.path.expanduser(path)

  def fingerprint(self) -> str:
    if os.path.isdir(path := self._path):
      path = indexed_files.fingerprint(list(files.walk(storage.locate(path))))
    return ', '.join(filter(None, (f'hf: {path}', self._configuration, self._named_split)))

  def read(self, seed: int | None) -> Iterator[dict[str, Any]]:
    dataset = self._stream
    # `datasets` raises different exceptions for each file format.
    with errors.prefixed(f'Cannot read {self.name}:', Exception):
      if seed is not None:
        dataset = dataset.shuffle(seed=seed, buffer_size=_SHUFFLE_BUFFER)
      yield from map(records.without_nested_nulls, dataset)

  @functools.cached_property
  def _stream(self) -> Any:
    if (path := self._path).startswith(('.', '/')) and not os.path.isdir(path):
      raise errors.UserError(f'{self.name}: there is no folder {path}.')
    with errors.prefixed(f'{self.name} needs `pip install datasets`:', ImportError):
      import datasets

    # `datasets` would call the hub to count a download, even for a local folder.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    saved = (os.path.join(path, name) for name in ('state.json', 'dataset_dict.json'))
    with errors.prefixed(f'Cannot open {self.name}:', Exception):
      if any(map(os.path.exists, saved)):
        splits = datasets.load_from_disk(path)
      else:
        splits = datasets.load_dataset(path, self._configuration or None, streaming=True)
    dataset = splits[self._choose_split(splits)] if isinstance(splits, dict) else splits
    return dataset.to_iterable_dataset() if isinstance(dataset, datasets.Dataset) else dataset
