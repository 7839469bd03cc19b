"""Train the model of train_mlp.py in several processes, with batch norm synchronised between them.

Each process takes its share of every batch. Statistics and gradients are summed over all of them through Gloo, so the
result is that of one process on the whole batch. Without --coordinator, this starts all processes on this machine.
On real hosts, run it once on each, with the address of the first:

    python train_distributed.py --coordinator first-host:1234 --processes 2 --process-id 0
    python train_distributed.py --coordinator first-host:1234 --processes 2 --process-id 1
"""

import argparse
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import digits
import jax_xsmm as jx
import train_mlp
import training
from training import PyTree

LOOPBACK = "127.0.0.1"


def shard_loss(
    params: PyTree, running: list[jx.Statistics], images: jax.Array, labels: jax.Array
) -> tuple[jax.Array, list[jx.Statistics]]:
    """What each device runs on its rows. `axis_name` is all it takes to synchronise batch norm."""
    loss, running = train_mlp.loss(params, running, images, labels, axis_name="batch")
    return jax.lax.pmean(loss, "batch"), running


def distribute(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Every process draws the same arrays from the same seed, and keeps the part that is its own."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), tree)


def save(path: Path, tree: PyTree) -> None:
    leaves = jax.tree.leaves_with_path(tree)
    with path.open("wb") as file:  # Given a name, NumPy would add ".npz" to it.
        np.savez(file, **{jax.tree_util.keystr(keys, simple=True, separator="/"): leaf for keys, leaf in leaves})


def address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, got {text}")
    return text


def run_worker(args: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    is_local = args.coordinator.rpartition(":")[0] in (LOOPBACK, "localhost")
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process_id,
        cluster_detection_method="deactivate",
        # JAX listens on every interface by default, which a run on one machine has no need for.
        coordinator_bind_address=args.coordinator if is_local else None,
    )
    is_first = args.process_id == 0
    mesh = Mesh(np.array(jax.devices()), ["batch"])
    replicated, by_rows = P(), P("batch")

    training_digits, held_out = digits.load()
    batches = digits.batches(training_digits, args.batch_size, args.seed)
    params, running = distribute(train_mlp.initialize(args.seed, args.hidden), NamedSharding(mesh, replicated))
    run = training.fit(
        # Differentiating through shard_map sums the gradients of the replicated weights over all devices.
        jax.shard_map(shard_loss, mesh=mesh, in_specs=(replicated, replicated, by_rows, by_rows), out_specs=replicated),
        params,
        running,
        (distribute(batch, NamedSharding(mesh, by_rows)) for batch in batches),
        optax.sgd(training.learning_rate_schedule(args), momentum=0.9),
        args.steps,
        quiet=not is_first,
    )

    params, running = jax.device_get((run.params, run.state))
    jax.distributed.shutdown()
    if is_first:
        if args.save:
            save(args.save, {"params": params, "statistics": running})
        score = train_mlp.accuracy(params, running, held_out)
        throughput = args.batch_size / run.seconds_per_step
        print(f"held-out accuracy {score:.1%}, {throughput:,.0f} digits/s, processes: {args.processes}")


def launch_workers(count: int) -> None:
    """Run this script `count` times on this machine. If one fails, end the others, which would wait for it."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        free_port = probe.getsockname()[1]
    command = [sys.executable, *sys.argv, f"--coordinator={LOOPBACK}:{free_port}"]
    workers = [subprocess.Popen([*command, f"--process-id={index}"]) for index in range(count)]
    try:
        while (statuses := [worker.poll() for worker in workers]) != [0] * count:
            if any(statuses):
                sys.exit(f"a process failed; exit statuses: {statuses}")
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def parse_arguments() -> argparse.Namespace:
    parser = training.make_parser(__doc__, steps=600, batch_size=256, hidden=256, learning_rate=0.2)
    parser.add_argument("--processes", type=training.positive_int, default=2, help="over all hosts (default: 2)")
    parser.add_argument("--coordinator", type=address, metavar="HOST:PORT", help="where process 0 awaits the others")
    parser.add_argument("--process-id", type=int, help="the number of this process, counted from 0")
    parser.add_argument("--save", type=training.output_path, metavar="FILE.npz", help="write the final weights here")
    args = parser.parse_args()
    if args.batch_size % args.processes:
        parser.error(f"--batch-size {args.batch_size} is not a multiple of --processes {args.processes}")
    if (args.coordinator is None) != (args.process_id is None):
        parser.error("--coordinator and --process-id must be given together")
    if args.process_id is not None and not 0 <= args.process_id < args.processes:
        parser.error(f"--process-id must be from 0 to {args.processes - 1}, got {args.process_id}")
    return args


def main() -> None:
    args = parse_arguments()
    if args.coordinator is None:
        launch_workers(args.processes)
    else:
        run_worker(args)


if __name__ == "__main__":
    main()
