"""botocore's model of the SageMaker API as a test oracle. moto enforces none of it, and botocore only a part."""

import functools

import botocore.session
import regex
from botocore.validate import validate_parameters


@functools.cache
def model():
    return botocore.session.Session().get_service_model("sagemaker")


def assert_within_limits(operation, request):
    shape = model().operation_model(operation).input_shape
    validate_parameters(request, shape)
    pending = [(operation, request, shape)]
    for path, value, shape in pending:
        rules = shape.metadata
        if "max" in rules:
            assert (value if isinstance(value, int | float) else len(value)) <= rules["max"], f"{path} is too large"
        if "pattern" in rules:
            assert regex.fullmatch(rules["pattern"], value), f"{path}={value!r} breaks {rules['pattern']}"
        if "enum" in rules:
            assert value in rules["enum"], f"{path}={value!r} is not a choice"
        if shape.type_name == "structure":
            pending += [(f"{path}.{key}", item, shape.members[key]) for key, item in value.items()]
        elif shape.type_name == "list":
            pending += [(f"{path}[]", item, shape.member) for item in value]
        elif shape.type_name == "map":
            pending += [(f"{path} key", key, shape.key) for key in value]
            pending += [(f"{path}.{key}", item, shape.value) for key, item in value.items()]
