"""Races the operations against plain JAX on the uses that a foreign call finds hard."""

import sys

from benchmarks.duel import Duel, run_duels
from benchmarks.hard_uses.uses import LISTED, swept
from benchmarks.options import make_parser, positive


def main() -> int:
    parser = make_parser("python -m benchmarks.hard_uses", __doc__, example="^narrow/.*/step")
    parser.add_argument("--sweep", type=positive, metavar="N", help="run N seeded random shapes and mappings instead")
    options = parser.parse_args()
    names = [swept(seed)[0] for seed in range(options.sweep)] if options.sweep else LISTED
    group = "swept" if options.sweep else "hard uses"
    return run_duels(
        "hard_uses", [Duel(name, group, "ours", "plain", 1e-3) for name in names], {"hard uses": 1.15}, options
    )


if __name__ == "__main__":
    sys.exit(main())
