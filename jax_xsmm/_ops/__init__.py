"""The operations. Each has a spec (signature, checks and shapes), its equations, and its native form."""
