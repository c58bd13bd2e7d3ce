"""Prints the mean KL of each quantised format from float32 transformers, on real reasoning."""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from engines import OURS, Engines, Worker
from transformers import AutoModelForCausalLM, AutoTokenizer


def read_texts(model: Path, traces: Path, count: int, length: int) -> list[list[int]]:
    """Returns the first tokens of the first traces that are long enough."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    answers = [
        trace.get("model_answer") or trace["deepseek-reasoner (question)"]
        for trace in json.loads(traces.read_text())
    ]
    texts = [tokenizer(answer)["input_ids"][:length] for answer in answers]
    return [text for text in texts if len(text) == length][:count]


def reference_logprobs(model: Path, texts: list[list[int]]) -> list[torch.Tensor]:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return [network(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts]


def mean_kl(worker: Worker, text: list[int], expected: torch.Tensor) -> float:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        worker.ask({"kind": "save_logits", "tokens": text, "path": file.name})
        actual = torch.from_numpy(np.load(file.name)).log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's folder")
    parser.add_argument("peers", type=Path, help="holds the environment llama/")
    parser.add_argument("traces", type=Path, help="a JSON file of MiP-Overthinking's responses")
    parser.add_argument("--texts", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=768)
    arguments = parser.parse_args()

    texts = read_texts(arguments.model, arguments.traces, arguments.texts, arguments.tokens)
    expected = reference_logprobs(arguments.model, texts)
    print("| engine | format | mean KL | for each text |")
    print("|---|---|---|---|")
    for weights in ("int8", "int4"):
        with ExitStack() as stack:
            engines = Engines(stack, arguments.model, weights, arguments.peers, threads=2)
            workers = {OURS: [engines.ours()], "llama.cpp": engines.llama(flashes=(True,))}
            for engine, formats in workers.items():
                for worker in formats:
                    each = [mean_kl(worker, *pair) for pair in zip(texts, expected, strict=True)]
                    listed = ", ".join(f"{kl:.2g}" for kl in each)
                    row = f"| {engine} | {worker.label} | {np.mean(each):.2g} | {listed} |"
                    print(row, flush=True)


if __name__ == "__main__":
    main()
