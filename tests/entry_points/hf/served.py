"""Ask the default handlers, as a client of the endpoint would.

Run by its path, it does so on another release of Transformers.
"""

import json
import sys
from pathlib import Path

from sm_launch.entry_points import inference


def client(model_dir):
    model = inference.model_fn(str(model_dir))

    def ask(inputs, beside=None, **parameters):
        body = json.dumps({"inputs": inputs, "parameters": parameters, **(beside or {})})
        answer = inference.predict_fn(inference.input_fn(body, "application/json"), model)
        return json.loads(inference.output_fn(answer, "application/json"))

    return ask


if __name__ == "__main__":
    requests = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([client(folder)(inputs, **parameters) for folder, inputs, parameters in requests]))
