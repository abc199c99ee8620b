import io
import shutil
import tarfile

import pytest
from transformers import AutoConfig, AutoModelForMaskedLM

from sm_launch.entry_points.hf.model import pretrained
from sm_launch.entry_points.hf.model.pretrained import locate
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import TASKS

MLM = TASKS["mlm"]


def test_an_archive_may_hold_the_model_one_folder_down(tiny_folder, tmp_path):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tiny_folder, "my-model")
    assert locate(None, tmp_path, tmp_path / "scratch") == str(tmp_path / "scratch" / "my-model")


@pytest.mark.parametrize(("name", "kind"), [("../outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)])
def test_an_archive_writes_only_plain_files_into_its_folder(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, ".."
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    with pytest.raises(UsageError, match="is a link or lies outside"):
        locate(None, tmp_path, tmp_path / "scratch")
    assert [file.name for file in tmp_path.rglob("*")] == ["model.tar.gz"]


def test_a_cut_archive_is_named(tiny_folder, tmp_path):
    path = tmp_path / "model.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.add(tiny_folder, ".")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UsageError, match="not a whole tar archive"):
        locate(None, tmp_path, tmp_path / "scratch")


def test_a_model_with_no_masked_head_is_refused(tmp_path):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="gpt2 model, which has no masked language head"):
        pretrained.open_source(str(tmp_path), MLM)


def test_a_folder_with_no_tokenizer_is_refused(tiny_folder, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_folder / name, tmp_path)
    with pytest.raises(UsageError, match="tokenizer"):
        pretrained.open_source(str(tmp_path), MLM)


def test_half_precision_weights_load_as_they_are_and_a_missing_head_is_reported(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    AutoModelForMaskedLM.from_pretrained(tiny_folder).base_model.half().save_pretrained(tmp_path)
    model, untrained = pretrained.load(pretrained.open_source(str(tmp_path), MLM), MLM, [])
    assert {str(weight.dtype) for weight in model.parameters()} == {"torch.float16"}
    assert "vocab_transform.weight" in untrained


def test_robertas_two_reserved_positions_are_not_offered(tokenizer):
    sizes = {"vocab_size": 9, "hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    source = pretrained.Source("", "", AutoConfig.for_model("roberta", max_position_embeddings=66, **sizes), tokenizer)
    assert pretrained.sequence_length(None, source, MLM) == 64


def test_an_encoder_is_refused_where_it_would_see_the_answer(tmp_path):
    AutoConfig.for_model("bert").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="bert model, which has no causal language head"):
        pretrained.open_source(str(tmp_path), TASKS["sft"])
