"""One module per contender, each run in a process of its own.

A contender defines `describe() -> dict[str, str]` (its versions), `supports(case) -> bool` and
`prepare(case, inputs) -> Program`. It imports only its own framework, which may live in another interpreter.
Those of whole programs and hard uses define `prepare(name, form, ...)` instead.
"""
