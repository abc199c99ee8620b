"""One decision a module, each with a function ``apply(plan, spec, survey)`` that returns the plan with it made.

A step raises ``refusal(...)`` where it cannot decide. ``resolve`` lists the steps in the order in which they run.
"""
