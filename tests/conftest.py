import jax

# Catch silent broadcasts, and let a GPU's products be compared with float64 (its default is TF32).
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
