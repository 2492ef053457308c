"""Checks muP on a small MoE, at two widths that differ eightfold, with and without it.

  python -m benchmarks.mup coordinates  # How much activations and their updates grow.
  python -m benchmarks.mup rates        # Held-out loss over a factor-2 grid of learning rates.

Further arguments are knobs, as in OPTIMIZER=muon.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import fiddle as fdl
import jax
import numpy as np

from paxml_moe.config import values
from paxml_moe.config.job import Job, Overrides
from paxml_moe.context import Context
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.layers.moe.router import Router
from paxml_moe.metrics import Sum
from paxml_moe.training.step.objective import context_of

NARROW, WIDE = 32, 256
_EVAL_BATCHES = 16


class _ReportingRouter(Router):
  def _logits(self, x: jax.Array, ctx: Context) -> jax.Array:
    self.add_summary('router_input', Sum(x))
    return super()._logits(x, ctx)


class SmallMoe(MoeTransformer):
  """Every width follows MODEL_DIMS. Heads grow in number, and not in size."""

  NUM_LAYERS = 2
  NUM_EXPERTS = 4
  DIMS_PER_HEAD = 16
  VOCAB_SIZE = 264
  TRAIN_DATA = 'python-stdlib'
  MAX_SEQ_LEN = 64
  GLOBAL_BATCH_SIZE = 8
  NUM_TRAIN_STEPS = 200
  FPROP_DTYPE = 'float32'
  CHECKPOINT_POLICY = 'save_everything'

  @property
  def NUM_HEADS(self) -> int:
    return self.MODEL_DIMS // self.DIMS_PER_HEAD

  @property
  def EXPERT_DIMS(self) -> int:
    return self.MODEL_DIMS // 2


class _Observed(SmallMoe):
  NUM_TRAIN_STEPS = 3
  LEARNING_RATE = 3e-4
  LR_SCHEDULE = 'constant'

  def router(self, layer: int) -> fdl.Config[Any]:
    fdl.update_callable(router := super().router(layer), _ReportingRouter)
    return router


class _Run:
  """One compiled step, which trains from the same start at any multiple of LEARNING_RATE."""

  def __init__(self, experiment: type[SmallMoe], knobs: dict[str, Any]) -> None:
    self.job = Job.create(experiment, Overrides.of(knobs), num_devices=1)
    self.program = self.job.program(jax.devices()[:1])
    self._batches = list(self.batches(self.job.train_input, self.job.task.train.num_train_steps))
    self._step = self.program.compile()

  def batches(self, data: Any, count: int) -> Iterator[Any]:
    for batch in itertools.islice(data.open(self.program.limits), count):
      yield self.program.put_batch(batch, data.batch_size)

  def trained(self, multiple: float = 1.0) -> Any:
    state = self.program.new_state(self.program.initial_weights())
    for batch in self._batches:
      scalars = self.program.step_scalars(state)
      scalars = scalars._replace(learning_rate=scalars.learning_rate * multiple)
      state, _ = self._step(state, batch, scalars)
    return state.weights


def coordinates(**knobs: Any) -> dict[str, tuple[float, float]]:
  """For each activation, its RMS after three steps, and the RMS of its update by those steps.

  The update of logits is that of their own weights, times their input. What their random initial
  weights contribute shrinks as 1 / sqrt(width) under muP, by design.
  """
  run = _Run(_Observed, knobs)
  (batch,) = run.batches(run.job.eval_input, 1)

  @run.program.jit
  def forward(weights: Any) -> tuple[Any, Any]:
    """Each block's output, and the input and the matrix of each kind of logits."""
    outputs = run.program.model(weights, context_of(batch), record_layers=True)
    (x,) = (one.total for path, one in outputs.summaries.items() if 'router_input' in path)
    (kernel,) = (weight for path, weight in weights.items() if path.endswith('router.kernel'))
    head = outputs.readout.hidden, outputs.readout.table.value.T
    return outputs.layer_outputs, {'router logits': (x, kernel[:, None]), 'output logits': head}

  first, last = (forward(weights) for weights in (run.program.initial_weights(), run.trained()))
  found = {f'block {at}': (_rms(x), _rms(x - first[0][at])) for at, x in last[0].items()}
  for name, (x, matrix) in jax.device_get(last[1]).items():
    found[name] = _rms(x @ matrix), _rms(x @ (matrix - np.asarray(first[1][name][1])))
  return found


def losses(rates: Sequence[float], **knobs: Any) -> list[float]:
  """The held-out loss after training at each peak learning rate."""
  run = _Run(SmallMoe, {'LEARNING_RATE': 1.0, **knobs})
  batches = list(run.batches(run.job.eval_input, _EVAL_BATCHES))

  def loss(weights: Any) -> float:
    return float(
      np.mean([run.program.eval_step(weights, one)['loss'].compute() for one in batches])
    )

  return [loss(run.trained(rate)) for rate in rates]


def _rms(x: jax.Array) -> float:
  return float(np.sqrt(np.square(x).mean()))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('check', choices=['coordinates', 'rates'])
  parser.add_argument('knobs', nargs='*', metavar='KNOB=VALUE')
  flags = parser.parse_args()
  knobs = {name: values.Typed(text) for name, _, text in (k.partition('=') for k in flags.knobs)}
  models = {
    f'{NARROW}': {**knobs, 'MODEL_DIMS': NARROW, 'MUP_BASE_DIMS': None},
    f'{WIDE}, muP': {'MUP_BASE_DIMS': NARROW, **knobs, 'MODEL_DIMS': WIDE},
    f'{WIDE}, no muP': {**knobs, 'MODEL_DIMS': WIDE, 'MUP_BASE_DIMS': None},
  }
  if flags.check == 'rates':
    rates = [2.0**power for power in range(-10, -2)]
    print('| Width |', ' | '.join(f'2^{np.log2(rate):.0f}' for rate in rates), '|')
    for name, settings in models.items():
      found = losses(rates, **settings)
      print(f'| {name} |', ' | '.join(f'{loss:.3f}' for loss in found), '|', flush=True)
    return
  for name, settings in models.items():
    found = coordinates(**settings).items()
    print(f'{name}:', '; '.join(f'{at} {size:.3g}, update {by:.3g}' for at, (size, by) in found))


if __name__ == '__main__':
  main()
