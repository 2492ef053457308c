"""The activations that the GPU's fused kernels spell out, against JAX's own and their gradients."""

import jax
import numpy as np
import pytest

from paxml_moe.kernels.activations import ACTIVATIONS, Glu, Ungated
from paxml_moe.kernels.expert_mlp.gpu import activations


@pytest.mark.parametrize('limit', [None, 3.0])
@pytest.mark.parametrize('name', ACTIVATIONS)
def test_values_and_gradients(name, limit):
  glu, random = Glu(name, limit, up_offset=1.0 if limit else 0.0), np.random.default_rng(0)
  # Many lie exactly at 0 and at the limit, where a slope jumps.
  gate, up, grad = np.round(random.normal(0, 3, (3, 4000)) * 8).astype(np.float32) / 8
  (found, ours), (expected, theirs) = (
    with_pullback(glu, gate, up) for with_pullback in (activations.value_and_pullback, jax.vjp)
  )
  np.testing.assert_allclose([found, *ours(grad)], [expected, *theirs(grad)], 1e-5, atol=2e-4)


@pytest.mark.parametrize('name', ACTIVATIONS)
def test_values_and_gradients_without_a_gate(name):
  up, grad = np.round(np.random.default_rng(0).normal(0, 3, (2, 4000)) * 8).astype(np.float32) / 8
  found, ours = activations.value_and_pullback(Ungated(name), up)
  expected, theirs = jax.vjp(ACTIVATIONS[name], up)
  np.testing.assert_allclose([found, *ours(grad)], [expected, *theirs(grad)], 1e-5, atol=2e-4)
