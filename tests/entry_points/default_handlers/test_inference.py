import io
import itertools
import json
import shutil
import subprocess
import sys

import numpy
import pytest
import torch
import transformers

from sm_launch.entry_points import inference
from sm_launch.entry_points.default_handlers.payloads import BadRequest
from tests.entry_points.hf.served import client
from tests.support import ENTRY_POINTS, write
from tests.tiny_model import MAX_LENGTH, VOCABULARY, make_family_model, make_tiny_model

LONG = "the cat sat " * MAX_LENGTH


def serve(folder, model, **tokenizer_settings):
    """A function that asks the handlers. The tokenizer has no limit of its own, as many on the hub have not."""
    model.save_pretrained(make_tiny_model(folder))
    settings = {"tokenizer_class": "DistilBertTokenizer", "do_lower_case": True, **tokenizer_settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    served = inference.model_fn(str(folder))

    def ask(inputs, **parameters):
        request = inference.input_fn(json.dumps({"inputs": inputs, "parameters": parameters}), "application/json")
        return json.loads(inference.output_fn(inference.predict_fn(request, served), "application/json"))

    return ask


def always_last(kind, labels):
    sizes = dict(vocab_size=len(VOCABULARY), max_position_embeddings=MAX_LENGTH, n_layers=1, n_heads=1, dim=8)
    model = kind(transformers.DistilBertConfig(**sizes, hidden_dim=8, id2label=dict(enumerate(labels))))
    model.classifier.bias.data[-1] = 10
    return model


def test_classification_names_its_label_and_takes_any_length(tmp_path):
    ask = serve(tmp_path, always_last(transformers.DistilBertForSequenceClassification, ["no", "yes"]))
    assert [row["label"] for row in ask(["the cat", LONG])] == ["yes", "yes"]
    assert [row["label"] for row in ask("the cat", top_k=2)] == ["yes", "no"]


def test_a_model_is_loaded_in_the_precision_and_on_the_devices_that_deploy_chose(tmp_path, monkeypatch):
    monkeypatch.setenv("SM_LAUNCH_DTYPE", "bfloat16")
    monkeypatch.setenv("SM_LAUNCH_DEVICE_MAP", "auto")
    asked, pipeline = {}, transformers.pipeline
    monkeypatch.setattr("transformers.pipeline", lambda task, **given: asked.update(given) or pipeline(task, **given))
    ask = serve(tmp_path, always_last(transformers.DistilBertForSequenceClassification, ["no", "yes"]))
    assert (ask("the cat")[0]["label"], asked["device_map"], "device" in asked) == ("yes", "auto", False)
    assert inference.model_fn(str(tmp_path)).model.dtype == torch.bfloat16


def test_entities_are_whole_words_to_the_end_of_a_long_text(tmp_path):
    ask = serve(tmp_path, always_last(transformers.DistilBertForTokenClassification, ["O", "B-pet"]))
    assert [(row["entity_group"], row["word"]) for row in ask("cats ran")] == [("pet", "cats"), ("pet", "ran")]
    assert [row["word"] for row in ask("cats", aggregation_strategy="none")] == ["cat", "##s"]
    assert len(ask(LONG)) == len(LONG.split())


def test_another_scripts_tagger_gets_words_as_conll_has_them(tmp_path):
    ask = serve(tmp_path, always_last(transformers.DistilBertForTokenClassification, ["O", "B-pet"]))
    words = ["KX-204", ",", "(", "U.S.", ")", "Rome", "'s", "12.50", ".", "\u5317", "\u4eac"]
    assert [row["word"] for row in ask("KX-204, (U.S.) Rome's 12.50. \u5317\u4eac")] == words
    with pytest.raises(BadRequest, match="Send it in parts") as refused:
        ask("a " * 3_000_000)
    assert refused.value.status_code == 413


def test_a_decoder_that_has_no_padding_token_classifies_a_batch_as_it_does_each_text(tmp_path):
    make_family_model(tmp_path, "gpt2", "AutoModelForSequenceClassification", ["no", "yes"])
    ask, texts = client(tmp_path), ["the cat", "a dog is on the mat"]
    assert ask(texts, batch_size=2) == [ask(text)[0] for text in texts]


@pytest.mark.parametrize(
    ("family", "auto_class", "known"),
    [
        ("bert", "AutoModelForMaskedLM", "top_k"),
        ("bert", "AutoModelForSequenceClassification", "function_to_apply"),
        ("bert", "AutoModelForTokenClassification", "aggregation_strategy"),
        ("bert", "AutoModel", "truncation"),
        ("gpt2", "AutoModelForCausalLM", "max_new_tokens"),
    ],
)
def test_an_unknown_parameter_is_named(tmp_path, family, auto_class, known):
    ask = client(make_family_model(tmp_path, family, auto_class))
    with pytest.raises(ValueError, match=f'unknown key "{known}s". Did you mean "{known}"') as refused:
        ask("the [MASK]", **{f"{known}s": 1})
    assert refused.value.status_code == 400


def test_a_chats_calls_reach_the_template_in_the_form_that_it_takes(tmp_path):
    def prompt(spelling, arguments, **parameters):
        template = "{% for m in messages %}{% for c in m.tool_calls %}{{ SPELLING }}{% endfor %}{% endfor %}"
        model.tokenizer.chat_template = template.replace("SPELLING", f"c.function.arguments{spelling}")
        call = {"role": "assistant", "content": None, "tool_calls": [{"name": "rain", "arguments": arguments}]}
        parameters.update(max_new_tokens=1, return_tensors=True)
        request = {"inputs": [call, {"from": "human", "value": "and?"}], "parameters": parameters}
        return model.tokenizer.decode(inference.predict_fn(request, model)[0]["generated_token_ids"][:-1])

    model = inference.model_fn(str(make_family_model(tmp_path, "gpt2", "AutoModelForCausalLM")))
    forms = itertools.product(["", " | tojson", " + ''"], [{"town": "Oslo"}, '{"town":"Oslo"}'])
    assert {prompt(*form) for form in forms} == {'{"town": "Oslo"}'}
    with pytest.raises(BadRequest, match="no place for tools"):
        prompt("", {}, tools=[{"name": "rain"}])


def test_generation_takes_text_or_messages_and_stays_within_the_context(tmp_path):
    sizes = dict(vocab_size=len(VOCABULARY), n_positions=MAX_LENGTH, n_layer=1, n_head=1, n_embd=8)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=3))
    # It always says "dog".
    model.transformer.ln_f.weight.data[:], model.transformer.ln_f.bias.data[:] = 0, 1
    model.lm_head.weight.data[VOCABULARY.index("dog")] = 10
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    ask = serve(tmp_path / "chat", model, chat_template="{% for m in messages %}{{ m.content }} {% endfor %}", **names)
    assert ask("the cat")[0]["generated_text"].count("dog") == MAX_LENGTH // 4
    assert ask(LONG)[0]["generated_text"].count("dog") == MAX_LENGTH // 4
    messages = [{"role": "user", "content": "the cat"}]
    answer = ask(messages, max_new_tokens=2)[0]["generated_text"][-1]
    assert (answer["role"], answer["content"].split()) == ("assistant", ["dog", "dog"])
    with pytest.raises(ValueError, match="no chat template"):
        serve(tmp_path / "plain", model, **names)(messages)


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


def test_a_bad_request_has_a_status_and_a_cause(tmp_path):
    model = inference.model_fn(str(make_tiny_model(tmp_path)))
    for body, cause in [
        ({}, 'no text under "inputs"'),
        *(({"inputs": inputs}, "neither text nor") for inputs in (None, 5, [], [["a"]])),
        ({"inputs": "the cat"}, "mask_token"),
        ({"inputs": LONG + "[MASK]"}, f"the model takes {MAX_LENGTH}"),
        ({"inputs": "[MASK]", "parameters": {"top_k": "many"}}, "str"),
        ({"inputs": "[MASK]", "paramters": {}}, '"paramters". Did you mean "parameters"'),
        ({"inputs": "[MASK]", "top_k": 1}, '"top_k" beside "inputs"'),
    ]:
        with pytest.raises(BadRequest, match=cause) as refused:
            inference.predict_fn(inference.input_fn(json.dumps(body), "application/json"), model)
        assert refused.value.status_code == 400


@pytest.mark.parametrize(("given", "used"), [("", "inference.py"), ("own.py", "own.py")])
def test_an_empty_program_means_the_archives_handlers_and_the_images_start_up_still_runs(tmp_path, given, used):
    image = write(tmp_path / "image" / "sitecustomize.py", "print('image')").parent
    shutil.copy(ENTRY_POINTS / "host" / "endpoint_sitecustomize.py", tmp_path / "sitecustomize.py")
    environment = {"SAGEMAKER_PROGRAM": given, "PYTHONPATH": f"{tmp_path}:{image}:{tmp_path}"}
    command = [sys.executable, "-c", "import os; print(os.environ['SAGEMAKER_PROGRAM'])"]
    assert subprocess.check_output(command, env=environment, text=True).split() == ["image", used]


def test_importing_the_handlers_loads_neither_torch_nor_transformers():
    program = "import sys, sm_launch.entry_points.inference; assert not {'torch', 'transformers'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
