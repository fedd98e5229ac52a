"""The Flax Linen modules, which users find in `fnrnn.linen`.

PyTorch's constructor arguments go in, without the input's size. The module that comes out makes or
reads its `params` under PyTorch's names, and calls `_ops` with them. `base` has what the `layers`
and the `cells` share, and `recurrent` runs any cell.
"""
