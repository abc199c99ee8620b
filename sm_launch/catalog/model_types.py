"""The kinds of model that each image's Transformers can train with one of the built-in trainer's heads."""

from sm_launch.entry_points.hf.releases import release

RELEASES = "4.21.1 4.26.0 4.28.1 4.36.0 4.46.1 4.48.0 4.49.0 4.55.0 4.56.2 5.3.0".split()
# A row has the first and the last of RELEASES whose auto classes have these values of `model_type`.
_TYPES = """
4.21.1 4.56.2 led nezha qdqbert speech_to_text_2 transfo-xl wav2vec2 xlm-prophetnet
4.21.1 5.3.0 albert bart bert bert-generation big_bird bigbird_pegasus blenderbot blenderbot-small bloom camembert
    canine codegen convbert ctrl data2vec-text deberta deberta-v2 distilbert electra flaubert fnet funnel gpt2 gpt_neo
    gpt_neox gptj ibert layoutlm layoutlmv2 layoutlmv3 longformer luke marian mbart megatron-bert mobilebert mpnet mvp
    nystromformer openai-gpt opt pegasus perceiver plbart prophetnet reformer rembert roberta roformer squeezebert
    tapas trocr xglm xlm xlm-roberta xlm-roberta-xl xlnet yoso
4.26.0 5.3.0 biogpt ernie esm git gpt-sw3 gpt_neox_japanese lilt markuplm roberta-prelayernorm roc_bert
4.28.1 4.56.2 ernie_m mega
4.28.1 5.3.0 cpmant gpt_bigcode llama xmod
4.36.0 4.56.2 open-llama
4.36.0 5.3.0 bros code_llama falcon fuyu mistral mixtral mpt mra mt5 musicgen persimmon phi rwkv t5 umt5 whisper
4.46.1 5.3.0 cohere dbrx falcon_mamba gemma gemma2 glm granite granitemoe jamba jetmoe mamba mamba2 mllama moshi
    musicgen_melody nemotron olmo olmoe phi3 phimoe qwen2 qwen2_moe recurrent_gemma stablelm starcoder2 zamba
4.48.0 5.3.0 aria_text bamba cohere2 diffllama emu3 modernbert olmo2
4.49.0 5.3.0 got_ocr2 granitemoeshared helium zamba2
4.55.0 5.3.0 arcee bitnet deepseek_v2 deepseek_v3 doge dots1 ernie4_5 ernie4_5_moe exaone4 falcon_h1 gemma3
    gemma3_text gemma3n gemma3n_text glm4 glm4_moe gpt_oss granitemoehybrid lfm2 llama4 llama4_text minimax
    modernbert-decoder phi4_multimodal qwen3 qwen3_moe smollm3 t5gemma xlstm
4.56.2 5.3.0 apertus hunyuan_v1_dense hunyuan_v1_moe seed_oss
5.3.0 5.3.0 afmoe blt cwm eurobert exaone_moe flex_olmo glm4_moe_lite glm_moe_dsa jais2 lfm2_moe longcat_flash
    minimax_m2 ministral ministral3 modernvbert nanochat nemotron_h olmo3 olmo_hybrid qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_next solar_open t5gemma2 vaultgemma youtu
"""


def releases_loading(model_type: str) -> list[str]:
    for first, last, *types in map(str.split, _TYPES.replace("\n    ", " ").strip().splitlines()):
        if model_type in types:
            return [each for each in RELEASES if release(first) <= release(each) <= release(last)]
    return []
