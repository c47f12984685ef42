"""Gives a sentence encoder int8 weights, and measures how far its embeddings move.

Needs the extras [examples] and [torch]. The first run downloads all-MiniLM-L6-v2 (90 MB, by
Sentence Transformers, under Apache 2.0) from Hugging Face. Arguments are the texts to embed.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional

import tensorwire

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH, MAX_TOKENS = 6, 12, 384, 256

TEXTS = [
    "Knead the dough and let it rise overnight before baking.",
    "A sourdough loaf needs a very hot oven.",
    "Restart the router if the wireless connection keeps dropping.",
    "An old network cable can make your internet slow.",
    "Puppies need short walks several times a day.",
    "A young dog should get a little exercise often.",
]


def embed(weights: dict[str, torch.Tensor], tokens: list[int]) -> torch.Tensor:
    """The mean of BERT's last layer."""

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        scale, shift = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, [WIDTH], scale, shift, eps=1e-12)

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: len(tokens)]
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        heads = (
            linear(x, f"{layer}.attention.self.{role}").unflatten(1, (HEADS, -1)).transpose(0, 1)
            for role in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
        x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        hidden = functional.gelu(linear(x, f"{layer}.intermediate.dense"))
        x = norm(x + linear(hidden, f"{layer}.output.dense"), f"{layer}.output")
    return x.mean(0)


def command(*arguments: str | Path) -> None:
    """Runs ``tensorwire ARGUMENTS``."""
    subprocess.run([sys.executable, "-m", "tensorwire.cli", *arguments], check=True)


texts = sys.argv[1:] or TEXTS
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
tokenized = [tokenizer.encode(text, padding=None).ids[:MAX_TOKENS] for text in texts]
original = Path(hf_hub_download(MODEL, "model.safetensors"))

with tempfile.TemporaryDirectory() as folder, tensorwire.local() as client:
    small, restored = Path(folder, "int8.safetensors"), Path(folder, "restored.safetensors")
    command("quantize", original, "--dtype", "int8", "-o", small, "--server", client.address)
    command("dequantize", small, "-o", restored, "--server", client.address)
    print(f"\nsize: {original.stat().st_size / 1e6:.1f} MB -> {small.stat().st_size / 1e6:.1f} MB")

    before, after = (
        torch.stack([embed(weights, tokens) for tokens in tokenized])
        for weights in map(load_file, (original, restored))
    )
    print("cosine of each embedding before and after, and the text that is nearest after:")
    nearest = client.knn(None, after, 1, metric="cosine").indices
    for text, cosine, others in zip(texts, client.cos_sim(before, after)[0], nearest, strict=True):
        print(f"  {cosine:.5f}  {text}", *(f"\n           -> {texts[i]}" for i in others), sep="")
