"""What all back ends share: the problem that they solve, and their place under JAX's transforms.

A `Layer` with its `Inputs` goes in, and `Outputs` come out (`problem`). `masks` says which steps
exist and where a sequence restarts, and `masking` applies that to arrays. `chunks` and `spans` cut
a long sequence into pieces. A `Kernel` is a forward and a backward pass for one platform, and
`primitive` gives such a pass its `vmap`, its sharding and its lowering.
"""
