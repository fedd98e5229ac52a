"""Steps under `lax.scan`, with masks, which JAX differentiates itself.

A step goes in with its inputs and masks, and the final state and the outputs come out. `running`
runs a user's step that is no program, and `reference` the equations of a built-in cell. For a
user's step, `padding` chooses what a masked row computes, `guards` keeps that row out of the
gradients, and `hoisting` takes large matrix products out of the loop.
"""
