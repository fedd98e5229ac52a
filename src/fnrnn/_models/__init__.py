"""Looking into a user's Flax model, for the code that loads, saves, compares or watches it.

A model goes in. `walk.index` gives its modules and arrays under their dotted names, which `paths`
joins and takes apart. `interception` lets a function take over the calls of one module in a copy of
the model.
"""
