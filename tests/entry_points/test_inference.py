import io
import json

import numpy
import pytest
import torch

from sm_launch.entry_points import inference


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_answers_json_and_numpy(tmp_path):
    layer = torch.nn.Linear(2, 1)
    torch.jit.save(torch.jit.script(layer), tmp_path / "model.pt")
    model, expected = inference.model_fn(str(tmp_path)), layer(torch.tensor([[1.0, 2.0]])).tolist()

    def answer(body, kind):
        return inference.output_fn(inference.predict_fn(inference.input_fn(body, kind), model), kind)

    assert json.loads(answer('{"inputs": [[1, 2]]}', "application/json")) == expected
    body = io.BytesIO()
    numpy.save(body, numpy.array([[1.0, 2.0]]))
    assert numpy.load(io.BytesIO(answer(body.getvalue(), "application/x-npy"))).tolist() == expected


def test_what_cannot_be_served_says_what_can(tmp_path):
    with pytest.raises(FileNotFoundError, match="model_fn"):
        inference.model_fn(str(tmp_path))
    with pytest.raises(ValueError, match="not JSON"):
        inference.input_fn(b"{", "application/json; charset=utf-8")
    with pytest.raises(ValueError, match="text/csv is not supported"):
        inference.input_fn(b"1,2", "text/csv")
