"""Most tests spend their time compiling programs that run once, on a few numbers."""

import functools

import jax
from jax._src import compiler

_usual_options = compiler.get_compile_options


def hurry(is_on=True):
    """Compile with little effort from now on, wherever a program has no options of its own.

    JAX has no public setting for XLA's options that can change within a process.
    """
    options = _options()

    def hurried(*args, env_options_overrides=None, **kwargs):
        own = env_options_overrides or dict(options)
        return _usual_options(*args, env_options_overrides=own, **kwargs)

    compiler.get_compile_options = hurried if is_on else _usual_options


def quickly(function):
    """`function`, compiled with little effort. Each call of this compiles afresh."""
    return jax.jit(functools.partial(function), compiler_options=_options())


def carefully(function):
    """`function`, compiled as a user's would be."""
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    return jax.jit(functools.partial(function), compiler_options=options)


@functools.cache
def _options():
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    # The older emitters take a third of the time, where XLA still has them.
    older = options | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=older).lower().compile()
    except jax.errors.JaxRuntimeError:
        return options
    return older
