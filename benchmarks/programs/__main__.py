"""Races whole training steps, with `accelerate` round the loss, against the same programs without it or in PyTorch."""

import importlib.util
import sys

from benchmarks.duel import Duel, run_duels
from benchmarks.options import make_parser
from benchmarks.programs import cnn, mlp, recurrent
from benchmarks.race import TRAINING_TOLERANCES

TARGETS = {"recurrent, float32": 2.0, "mlp, float32": 1.2, "mlp, bfloat16": 1.6, "cnn, float32": 1.4}


def main() -> int:
    options = make_parser("python -m benchmarks.programs", __doc__, example="^ppo.*/float32").parse_args()
    kinds = ("recurrent", recurrent, "float32"), ("mlp", mlp, "float32"), ("mlp", mlp, "bfloat16")
    duels = [
        Duel(name, f"{kind}, {dtype}", dtype, "original", TRAINING_TOLERANCES[dtype])
        for kind, module, dtype in kinds
        for name in module.PROGRAMS
    ]
    twins = "cnn_twins" if importlib.util.find_spec("torch") else None
    duels += [
        Duel(name, "cnn, float32", "float32", "original", TRAINING_TOLERANCES["float32"], twins)
        for name in cnn.PROGRAMS
    ]
    in_own_scan = [name for name in recurrent.PROGRAMS if name.startswith("ppo")]
    duels += [
        Duel(name, "linen.accelerate", "linen", "original", TRAINING_TOLERANCES["float32"]) for name in in_own_scan
    ]
    return run_duels("programs", duels, TARGETS, options, "Training steps of unedited programs, with jx.accelerate")


if __name__ == "__main__":
    sys.exit(main())
