"""One module per contender, each run in a process of its own.

A contender defines `describe() -> dict[str, str]` (its versions), `supports(case) -> bool` and
`prepare(case, inputs) -> Program`. It imports only its own framework, which may live in another interpreter.
Those of a duel hold both of its forms, and define `describe` and `prepare(name, form)`.
"""
