"""The pure steps that ``resolve`` applies in turn. Each has ``apply(plan, spec, survey)``, which may refuse."""
