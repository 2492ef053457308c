"""Ways to compute and to send with fewer bits."""

from paxml_moe.sweep.evidence import Evidence, Operation
from paxml_moe.sweep.features.declaration import feature
from paxml_moe.sweep.features.dispatch import RINGS


@feature(same_result={'FPROP_DTYPE': 'bfloat16'}, rounds=True, bits=16)
def bfloat16(run: Evidence) -> bool:
  """The blocks' results are in bfloat16."""
  outputs = (one for one in run.operations('name') if one.params['name'] == 'mixer_output')
  return {output.results[0].dtype.name for output in outputs} == {'bfloat16'}


@feature(
  same_result={'MOE_TOKEN_DTYPE': 'float8_e4m3fn', 'MOE_GRADIENT_QUANTIZATION': 'rowwise'},
  needs=[RINGS],
  rounds=True,
)
def rounding(run: Evidence) -> bool:
  """The ring gathers its tokens in E4M3, and their gradients in E5M2."""
  gathered = {one.inputs[0].dtype.name for one in run.operations('all_gather')}
  return gathered >= {'float8_e4m3fn', 'float8_e5m2'}


@feature(same_result={'MATMUL_DTYPE': 'float8_e4m3fn'}, rounds=True, cost=1.3)
def fp8_matmuls(run: Evidence) -> bool:
  """The operands of dense matmuls are rounded to fp8, and so are those of sorted experts."""
  return _rounds_operands(run)


@feature(same_result={'MATMUL_DTYPE': 'int8'}, rounds=True, cost=1.3)
def int8_matmuls(run: Evidence) -> bool:
  """The same, in int8."""
  return _rounds_operands(run)


def _rounds_operands(run: Evidence) -> bool:
  casts = run.operations('convert_element_type')
  rounded = [one for one in casts if one.params['new_dtype'] == run.knobs['MATMUL_DTYPE']]
  # The dispatch rounds tokens for its own reasons too, but no other code there rounds matrices.
  in_experts = any('/dispatch' in one.scope and _is_matrices(run, one) for one in rounded)
  is_sorted = run.knobs.get('MOE_DISPATCH', 'dense') != 'dense'
  return any('/dispatch' not in one.scope for one in rounded) and in_experts == is_sorted


def _is_matrices(run: Evidence, cast: Operation) -> bool:
  shape, specs = cast.results[0].shape, run.program.blueprint.weights.values()
  widths = {one.shape[1] for one in specs if one.axes[:2] == ('experts', 'embed')}
  return len(shape) == 3 and not widths.isdisjoint(shape[1:])
