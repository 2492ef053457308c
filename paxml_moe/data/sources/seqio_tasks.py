"""Importing this registers the default corpus as the SeqIO task `python_stdlib`."""

import random
from typing import Any

import tensorflow as tf

from paxml_moe.data.sources import python_stdlib
from paxml_moe.data.tokenizers.seqio_vocabulary import seqio

__all__ = ['seqio']


def _stdlib_passages(split: str, shuffle_files: bool, seed: int | None = None) -> Any:
  passages = list(python_stdlib.PythonStdlib(is_training=split == 'train').passages())
  if shuffle_files:
    random.Random(seed).shuffle(passages)
  return tf.data.Dataset.from_tensor_slices({'targets': passages})


seqio.TaskRegistry.add(
  'python_stdlib',
  source=seqio.FunctionDataSource(_stdlib_passages, splits=['train', 'validation']),
  preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
  output_features={'targets': seqio.Feature(seqio.ByteVocabulary())},
)
