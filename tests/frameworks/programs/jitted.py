"""A compiled gradient in JAX."""

import jax
import probe

weights = jax.random.normal(jax.random.key(0), (256, 256)) / 16
gradient = jax.jit(jax.grad(lambda matrix: jax.numpy.tanh(matrix @ matrix).sum()))(weights)
probe.hold("main", float(abs(gradient).sum()))
