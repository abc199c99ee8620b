import torch
import transformers

from sm_launch.entry_points.hf.model import adapters
from sm_launch.entry_points.hf.options.parsing import Options


def test_adapters_leave_a_router_of_experts_alone():
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2, vocab_size=32)
    config = transformers.AutoConfig.for_model("phimoe", num_hidden_layers=1, num_local_experts=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    adapters.restrict(model, Options(lora_r=2), "vocabulary", ())
    assert [name.rpartition(".")[2] for name in adapters.adapted(model)] == ["q_proj", "k_proj", "v_proj", "o_proj"]
    assert model(torch.tensor([[3, 4]])).logits.isfinite().all()
