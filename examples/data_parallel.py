"""Train a GRU on several machines, save it with Orbax, and resume after a failure.

Run the same command on each machine, with its own `--process-id` and a directory that all share:

    python examples/data_parallel.py DIRECTORY --coordinator HOST:PORT --processes 2 --process-id 0

With only a directory it is one process. Run it again to continue from the last checkpoint. Data
and dropout depend on the step alone, so the losses depend neither on the number of processes nor
on interruptions. The task is to name the most frequent symbol in a sequence.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fnrnn

SYMBOLS, LONGEST, HIDDEN, BATCH = 4, 20, 32, 64
OPTIMIZER = optax.adam(1e-2)


def example(step: int, row: int) -> dict[str, np.ndarray]:
    """One row of one step's batch."""
    rng = np.random.default_rng((step, row))
    symbols, length = rng.integers(SYMBOLS, size=LONGEST), rng.integers(1, LONGEST + 1)
    return {
        "x": np.eye(SYMBOLS, dtype=np.float32)[symbols],
        "length": np.int32(length),
        "label": np.int32(np.bincount(symbols[:length]).argmax()),
    }


def load_batch(step: int, sharding: NamedSharding) -> dict[str, jax.Array]:
    """The whole batch, of which each process makes only the rows that its own devices hold."""
    slices = sharding.addressable_devices_indices_map((BATCH,)).values()
    rows = sorted(row for (part,) in slices for row in range(BATCH)[part])
    local = jax.tree.map(lambda *a: np.stack(a), *(example(step, row) for row in rows))
    return jax.tree.map(partial(jax.make_array_from_process_local_data, sharding), local)


def initial_state() -> dict[str, Any]:
    """All that a checkpoint holds. Every process draws the same values."""
    params = {
        "gru": fnrnn.init_params(jax.random.key(0), "gru", SYMBOLS, HIDDEN, num_layers=2),
        "head": 0.1 * jax.random.normal(jax.random.key(1), (HIDDEN, SYMBOLS)),
    }
    return {"params": params, "optimizer": OPTIMIZER.init(params)}


@partial(jax.jit, donate_argnums=0)
def train_step(state: Any, batch: Any, step: int) -> tuple[Any, jax.Array]:
    """One update. The compiler sums the gradients over the devices."""

    def loss_of(params: Any) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(2), step)
        _, h = fnrnn.gru(
            batch["x"],
            None,
            params["gru"],
            dropout=0.1,
            train=True,
            batch_first=True,
            lengths=batch["length"],
            key=key,
        )
        logits = h[-1] @ params["head"]
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["label"], SYMBOLS)).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state["params"])
    updates, optimizer = OPTIMIZER.update(gradients, state["optimizer"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}, loss


def train(directory: Path, steps: int, save_every: int) -> None:
    """Train up to step `steps`, from the last checkpoint in `directory` if there is one."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    make_state = jax.jit(initial_state, out_shardings=NamedSharding(mesh, P()))
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(directory.resolve(), options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            state = checkpoints.restore(
                done, args=ocp.args.StandardRestore(make_state.eval_shape())
            )
            say(f"resuming after step {done}")
        else:
            state = make_state()
        for step in range(done + 1, steps + 1):
            state, loss = train_step(state, load_batch(step, NamedSharding(mesh, P("data"))), step)
            say(f"step {step} loss {float(loss):.7f}")
            if step % save_every == 0 or step == steps:
                # This writes in the background. A checkpoint counts only once it is complete.
                checkpoints.save(step, args=ocp.args.StandardSave(state))


def say(text: str) -> None:
    """Print from the first process only."""
    if jax.process_index() == 0:
        print(text, flush=True)


def main() -> None:
    """Join the other processes, and train."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="for checkpoints")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="an address of process 0")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    options = parser.parse_args()
    if min(options.steps, options.save_every, options.processes) < 1:
        parser.error("--steps, --save-every and --processes must be positive")
    if not 0 <= options.process_id < options.processes:
        parser.error(f"--process-id must be from 0 to {options.processes - 1}")
    if (options.processes > 1) != (options.coordinator is not None):
        parser.error("--coordinator goes with --processes above 1")
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,  # The default is every interface.
        )
    if BATCH % jax.device_count():
        parser.error(f"{jax.device_count()} devices cannot share a batch of {BATCH} evenly")
    train(options.directory, options.steps, options.save_every)


if __name__ == "__main__":
    main()
