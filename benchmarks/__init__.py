"""Speed tests: `python -m benchmarks` races the peers, `python -m benchmarks.properties` checks one-off claims."""
