"""Uses that a foreign call finds hard: tiny, narrow, mapped, sharded, and derivatives beyond the first."""
