"""From a step's jaxpr to a program.

The jaxpr of `(state, x) -> (state, y)` goes in. `Parts` come out: a program for its recurrence, and
what JAX must compute before and after that. If no program can express the recurrence, `causes` has
every leaf and line at fault.

Start with `parts` and `translation`, which explain the method. `cells` makes programs of the
built-in cells. `batch_axes` and `linearity` analyse a step for the loop that runs whatever is no
program. `loops` finds the scans in a whole function.
"""
