"""Gives every test eight CPU devices."""

import paxml_moe  # noqa: F401  Sets JAX's environment, so it comes first.

# isort: split
import jax

jax.config.update('jax_num_cpu_devices', 8)
