"""Runs a small BERT encoder from its weights, for a model that has no ONNX form to download."""

HEADS = 12


def load(model):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download(model, "model.safetensors"))


def token_vectors(weights, ids):
    """The last layer's output for a batch of token numbers that has no padding."""
    import torch
    from torch.nn import functional

    def dense(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        scale, shift = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, scale.shape, scale, shift, eps=1e-12)

    words, places, kinds = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[torch.from_numpy(ids)] + places[: ids.shape[1]] + kinds[0])
    for number in range(sum(name.endswith("intermediate.dense.weight") for name in weights)):
        layer = f"encoder.layer.{number}"
        heads = (
            dense(f"{layer}.attention.self.{name}", x).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", mixed))
        inner = functional.gelu(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", inner))
    return x.numpy()
