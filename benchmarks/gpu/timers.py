"""The timed runs of `benchmarks.gpu.measure`, which gives each framework a process of its own.

Each result is printed at once as a line of JSON, so that a run that is cut short keeps the rest.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

WARM_UP, REPEATS = 3, 20
COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION"
# A command buffer is a CUDA graph: many launches that the host pays for once.
COMMAND_BUFFERS: dict[str, dict[str, Any]] = {
    "no command buffers": {"xla_gpu_enable_command_buffer": ""},
    "loops in command buffers": {"xla_gpu_enable_command_buffer": f"{COMMANDS},WHILE"},
    "loops unrolled in command buffers": {
        "xla_gpu_enable_command_buffer": f"{COMMANDS},WHILE",
        "xla_gpu_command_buffer_unroll_loops": True,
    },
}


class Plan(NamedTuple):
    """What to time. `sizes` is T, B, I, H."""

    sizes: list[int]
    modes: list[str]
    dtypes: list[str]
    unrolls: list[int]
    cpu: bool


def report(contender: str, mode: str, dtype: str, training: bool, prepare: Callable) -> None:
    """Time the function that `prepare` returns, which must wait for its results."""
    record = {"contender": contender, "mode": mode, "dtype": dtype, "training": training}
    try:
        run, seconds = prepare(), []
        for _ in range(WARM_UP + REPEATS):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        record["milliseconds"] = 1e3 * statistics.median(seconds[WARM_UP:])
    except Exception as error:  # One contender's failure must not cost the others their turn.
        record["error"] = f"{type(error).__name__}: {error}"
    print(json.dumps(record), flush=True)


def time_torch(plan: Plan) -> None:
    """PyTorch's layers, which call cuDNN on a GPU."""
    import torch

    def prepare(mode: str, dtype: str, training: bool) -> Callable[[], None]:
        place = {"device": "cpu" if plan.cpu else "cuda", "dtype": getattr(torch, dtype)}
        kind = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM}.get(mode)
        layer = (kind or partial(torch.nn.RNN, nonlinearity=mode[4:]))(*plan.sizes[2:], **place)
        x = torch.randn(plan.sizes[:3], requires_grad=training, **place)
        layer.train(training)

        def run() -> None:
            with torch.set_grad_enabled(training):
                y = layer(x)[0]
                if training:
                    torch.autograd.grad(y.float().square().sum(), [x, *layer.parameters()])
            if not plan.cpu:
                torch.cuda.synchronize()

        return run

    for task in itertools.product(plan.modes, plan.dtypes, (False, True)):
        report("PyTorch", *task, partial(prepare, *task))


def time_jax(plan: Plan) -> None:
    """fnrnn in each arrangement, Flax and `jax.experimental.rnn`."""
    import jax

    from benchmarks.gpu import programs
    from fnrnn._backends import schedule

    default = schedule.ACCELERATOR

    @cache
    def build(make: Callable, case: programs.Case) -> programs.Program:
        program = make(case)
        return program._replace(arguments=jax.device_put(program.arguments))

    def lower(make: Callable, case: programs.Case, training: bool, unroll: int) -> tuple[Any, Any]:
        # A trial on the CPU runs the accelerator's schedule too.
        schedule.CPU = schedule.ACCELERATOR = default._replace(unroll=unroll)
        jax.clear_caches()
        program = build(make, case)
        return jax.jit(program.function(training)).lower(*program.arguments), program.arguments

    def contenders(case: programs.Case) -> Iterator[tuple[str, Callable, int, dict[str, Any]]]:
        yield "fnrnn", programs.ours, default.unroll, {}
        yield "Flax", programs.flax, default.unroll, {}
        if (case.mode, case.dtype) == ("lstm", "float32") and not plan.cpu:
            yield "jax.experimental.rnn", programs.cudnn, default.unroll, {}
        for unroll in plan.unrolls:
            yield f"fnrnn, unroll {unroll}", programs.ours, unroll, {}
        for name, flags in COMMAND_BUFFERS.items():
            yield f"fnrnn, {name}", programs.ours, default.unroll, flags

    def prepare(compiling: Any, arguments: Any) -> Callable[[], Any]:
        if isinstance(compiling, Exception):
            raise compiling
        compiled = compiling.result()
        return lambda: jax.block_until_ready(compiled(*arguments))

    for mode, dtype in itertools.product(plan.modes, plan.dtypes):
        case, jobs = programs.Case(mode, tuple(plan.sizes), dtype), []
        # Compiling takes most of the time, so it is done in parallel, and before any timing.
        with ThreadPoolExecutor() as pool:
            for training in (False, True):
                for name, make, unroll, flags in contenders(case):
                    try:
                        lowered, arguments = lower(make, case, training, unroll)
                        jobs.append(
                            (name, training, pool.submit(lowered.compile, flags), arguments)
                        )
                    except Exception as error:
                        jobs.append((name, training, error, None))
        for name, training, compiling, arguments in jobs:
            report(name, mode, dtype, training, partial(prepare, compiling, arguments))


if __name__ == "__main__":
    {"torch": time_torch, "jax": time_jax}[sys.argv[1]](Plan(**json.loads(sys.argv[2])))
