"""The expert MLP of one device, from unsorted tokens to their combined output."""

from paxml_moe.kernels.expert_mlp import cpu, every_expert, layout
from paxml_moe.kernels.expert_mlp.gpu.kernels import HopperKernels
from paxml_moe.kernels.expert_mlp.params import Bank, ExpertParams, Routing, Tokens
from paxml_moe.kernels.expert_mlp.unfused import mlp as unfused


def expert_mlp(x: Tokens, routing: Routing, params: Bank, spec: unfused.Sorter) -> Tokens:
  """Gives each token the weighted sum of its experts' outputs. Nothing here crosses devices.

  Args:
    x: [N, D], or [N, D / 128, 128] in the 3D layout of `layout.py`.
    routing: [N, K]. An id outside 0 .. G - 1 is no expert of this device, and adds nothing.
    params: This device's G experts, gathered. Only standard ones take the fused GPU kernels.
    spec: The back end, the buffer's size and the layout of x.

  Returns:
    The result, in the layout of x.
  """
  kernels, (experts, width, _) = spec.kernels, params.shape
  if isinstance(kernels, every_expert.EveryExpert):
    return Tokens(every_expert.run(x.values, routing, params))
  plan = kernels.plan(routing.ids, experts, spec.capacity)
  if isinstance(kernels, HopperKernels) and kernels.is_fused:
    from paxml_moe.kernels.expert_mlp.gpu import mlp as gpu  # Pallas is slow to import.

    assert isinstance(params, ExpertParams)
    y = gpu.run(kernels, x.values, routing.weights, plan, params)
  elif cpu.suits(kernels, params):
    y = cpu.run(layout.flatten(x.values, width), routing.weights, plan, params)
  else:
    return unfused.run(spec, x, routing.weights, plan, params)
  return Tokens.expecting_gradient(layout.unflatten(y, x.values.shape[1:]), spec.gradient_dtype)
