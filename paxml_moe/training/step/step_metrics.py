"""Turns what a step reports into named numbers."""

import collections
import functools
from typing import Any

import jax
import numpy as np

from paxml_moe.metrics import Statistic
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.training.step.objective import MTP_LOSS
from paxml_moe.training.step.optimizer_step import StepReport

Metrics = dict[str, Any]


def of_step(report: StepReport, blueprint: Blueprint) -> tuple[Metrics, dict[str, Metrics]]:
  """A step's metrics by name, and its per-layer metrics by name and then by layer."""
  stats = report.stats
  aux_losses = {name: float(loss.compute()) for name, loss in stats.aux_losses.items()}
  metrics: Metrics = {
    'loss': float(stats.loss.compute()),
    'aux_loss': float(sum(aux_losses.values())),
    'grad_norm': float(report.grad_norm),
    'learning_rate': float(report.learning_rate),
    'total_weights': float(stats.loss.weight),
    'dropped_tokens': 0,
    **aux_losses,
    **{name: statistic.compute().tolist() for name, statistic in stats.task.items()},
  }
  if by_depth := {name: float(loss.compute()) for name, loss in stats.mtp_losses.items()}:
    metrics |= by_depth | {MTP_LOSS: sum(by_depth.values()) / len(by_depth)}
  by_layer: dict[str, Metrics] = {}
  for name, found in _by_layer(stats.layers, blueprint).items():
    layers = dict(sorted(found.items(), key=lambda item: item[0] or 0))
    values = {layer: np.asarray(part.compute()).tolist() for layer, part in layers.items()}
    by_layer[name] = {str(layer): value for layer, value in values.items() if layer is not None}
    if not any(isinstance(value, list) for value in values.values()):
      total = functools.reduce(lambda ours, theirs: ours.merge(theirs), layers.values())
      metrics[name] = total.compute().tolist()
  if loads := by_layer.get('expert_load'):
    peaks = {layer: max(load) * len(load) / max(sum(load), 1) for layer, load in loads.items()}
    idle = {layer: load.count(0) for layer, load in loads.items()}
    by_layer |= {'peak_expert_load': peaks, 'idle_experts': idle}
    metrics |= {'peak_expert_load': max(peaks.values()), 'idle_experts': sum(idle.values())}
  return metrics, by_layer


def _by_layer(
  by_path: dict[str, Statistic], blueprint: Blueprint
) -> dict[str, dict[int | None, Statistic]]:
  merged: dict[str, dict[Any, Statistic]] = collections.defaultdict(dict)
  for path, statistic in by_path.items():
    layers, found = blueprint.layers_of(path), merged[path.rpartition('.')[2]]
    # Widen the statistic to 64 bits, since its sum over layers may overflow 32.
    leaves, structure = jax.tree.flatten(statistic)
    leaves = [
      np.asarray(leaf, np.int64 if leaf.dtype.kind in 'iu' else np.float64) for leaf in leaves
    ]
    for index, layer in enumerate(layers or [blueprint.lone_layer(path)]):
      part = jax.tree.unflatten(structure, [leaf[index] if layers else leaf for leaf in leaves])
      found[layer] = found[layer].merge(part) if layer in found else part
  return merged
