"""Ask the default handlers, as a client of the endpoint would.

Run by its path, it does so on another release of Transformers, with the handlers as the only file of ours.
"""

import json
import runpy
import sys
from pathlib import Path

HANDLERS = runpy.run_path(str(Path(__file__).resolve().parents[3] / "entry_points" / "inference.py"))


def client(model_dir):
    model = HANDLERS["model_fn"](str(model_dir))

    def ask(inputs, beside=None, **parameters):
        body = json.dumps({"inputs": inputs, "parameters": parameters, **(beside or {})})
        answer = HANDLERS["predict_fn"](HANDLERS["input_fn"](body, "application/json"), model)
        return json.loads(HANDLERS["output_fn"](answer, "application/json"))

    return ask


if __name__ == "__main__":
    requests = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([client(folder)(inputs, **parameters) for folder, inputs, parameters in requests]))
