"""What the NNX and the Linen modules do alike.

A module's attributes and the arguments of its call go in, and a call of `_ops` comes out. `common`
serves the built-in layers and cells, and `signatures` documents their constructors. The other files
are `Recurrent`, which runs any cell: start with `recurrent`.
"""
