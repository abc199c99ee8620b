from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers

from sm_launch.entry_points.worker.small_models import SmallModels, smaller

FAMILIES = "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gemma3_text phi3 gpt_neox gptj gpt_neo opt falcon"


@pytest.mark.parametrize("family", [*FAMILIES.split(), "bert", "distilbert", "deberta-v2", "t5", "bart"])
def test_a_full_size_architecture_runs_once_it_is_small(family):
    full = transformers.AutoConfig.for_model(family)
    small = smaller(full.to_dict())
    assert smaller(small) is None
    model = transformers.AutoModel.from_config(type(full).from_dict(small))
    assert model.num_parameters() < 35e6
    assert model.config.vocab_size == full.vocab_size
    assert set(small.get("layer_types") or ()) == set(full.to_dict().get("layer_types") or ())
    ids = torch.tensor([[5, 6, 7]])
    more = {"decoder_input_ids": ids} if full.is_encoder_decoder else {}
    assert model(input_ids=ids, **more).last_hidden_state.isfinite().all()


def test_a_small_model_and_a_width_that_the_script_spells_out_stay():
    assert (
        smaller(transformers.BertConfig(num_hidden_layers=4, hidden_size=128, num_attention_heads=2).to_dict()) is None
    )
    small = smaller(transformers.BertConfig().to_dict(), kept_widths={768})
    assert (small["num_hidden_layers"], small["hidden_size"], small["intermediate_size"]) == (2, 768, 3072)


def test_nothing_is_uploaded_to_the_hub(tmp_path):
    class HfApi(huggingface_hub.HfApi):
        pass

    # This endpoint is no address, so a request would raise.
    module, said = SimpleNamespace(HfApi=HfApi, api=HfApi(endpoint="nowhere")), []
    SmallModels((), said.append, is_users=True).changes()["huggingface_hub.hf_api"](module)
    module.api.create_commit("me/model", [], commit_message="trained")
    module.upload_folder(repo_id="me/model", folder_path=tmp_path, run_as_future=True).result()
    assert said == ["Nothing is uploaded to the hub."] * 2


def test_an_old_trainer_pushes_nothing_with_git():
    class Trainer:
        init_git_repo = _push_from_checkpoint = push_to_hub = None

    said = []
    SmallModels((), said.append, is_users=True).changes()["transformers.trainer"](SimpleNamespace(Trainer=Trainer))
    Trainer().init_git_repo(at_init=True)
    Trainer()._push_from_checkpoint("checkpoint-1")
    Trainer().push_to_hub()
    assert said == ["Nothing is uploaded to the hub."] * 3
