"""Writes a checkpoint of random weights in the layer shapes of Qwen3.5-27B, for compare.py."""

import argparse
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPE = Path(__file__).parents[1] / "qwen3.5-27b.json"


def write_tokenizer(folder: Path, size: int) -> None:
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    names += [f"t{token}" for token in range(len(names), size)]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    arguments = parser.parse_args()

    shape = json.loads(SHAPE.read_text())
    # The vocabulary shrinks with the layers, so that the output matrix keeps its share of the work.
    shape["vocab_size"] = shape["vocab_size"] * arguments.layers // shape["num_hidden_layers"]
    shape["num_hidden_layers"] = arguments.layers
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(shape.pop("model_type"), **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(arguments.folder)
    write_tokenizer(arguments.folder, config.vocab_size)


if __name__ == "__main__":
    main()
