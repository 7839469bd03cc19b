"""The command without a script. With one, `_command` has taken over by now."""

import sys

from jax_xsmm._check.report import check, print_versions

if sys.argv[1:] == ["--check"]:
    sys.exit(not check())
print_versions()
