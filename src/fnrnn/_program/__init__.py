"""A program: one step for one row of the batch, in the form that every back end runs.

A `Graph` of operations on flat vectors goes in, with a function that derives its gradients. A
`Program` comes out, which knows its forward pass, its backward pass, and the residuals that the one
saves for the other. `elementwise` lists the operations, and `evaluate` computes a graph in JAX.
Nothing here reads a jaxpr.
"""
