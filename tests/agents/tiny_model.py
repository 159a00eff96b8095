"""Writes a small public chat model as GGUF, because llama.cpp's builds ship no converter."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import safetensors.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(path):
    config, vocabulary, chat = (
        json.loads(Path(_fetch(name)).read_bytes())
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, config)
    _add_tokenizer(writer, vocabulary, config)
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in safetensors.torch.load_file(_fetch("model.safetensors")).items():
        weights = tensor.float().numpy()  # portable builds emulate float16, slowly
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring pairs, where these weights pair a head's two halves.
            halves = weights.reshape(-1, 2, head // 2, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _fetch(name):
    return huggingface_hub.hf_hub_download(MODEL, name)


def _describe(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, vocabulary, config):
    ids, merges = vocabulary["model"]["vocab"], vocabulary["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    special = {each["content"] for each in vocabulary["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
