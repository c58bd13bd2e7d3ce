"""The work of `train-draft`, from prompts to a head's folder. Running it again resumes it.

In format 1, its work folder has settings.json, a list of Examples in each examples-<first>.pt, and
the Fitter's state in head-<examples>-<epochs>.pt, whose name ends with the MLP's size if one was
given.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import Generator, _core
from .._errors import ArgumentError
from .._files import read_json
from .examples import Example, Writer, load_examples
from .fit import Fitter, choose_vocabulary
from .head import Head
from .prompts import Chat

_WORK_FORMAT = 1
_HELD_OUT_SHARE = 0.01
_ROPE_THETA = 10_000.0

# A report takes a stage's name, the amount done, the total amount and a remark.
Report = Callable[[str, int, int, str], None]


@dataclasses.dataclass
class Job:
    model_folder: Path
    prompts: list[Chat]
    out: Path
    tokens: int
    max_tokens: int
    temperature: float
    epochs: int
    threads: int | None
    mlp_size: int | None = None

    @property
    def work(self) -> Path:
        return self.out / "training"

    def run(self, load: Callable[[], Generator], report: Report) -> list[float]:
        """Trains the head, and returns its agreement with the model on held-out text, by depth."""
        self._claim_folder()
        with load() as generator:
            # Of a model that is split across GPUs, PyTorch gets the first.
            device = (
                generator.info().device.partition(",")[0] if torch.cuda.is_available() else "cpu"
            )
            writer = Writer(generator, self.prompts, self.max_tokens, self.temperature)
            writer.write(
                self.work, self.tokens, lambda done: report("Generating", done, self.tokens, "")
            )
        examples = [one for one in load_examples(self.work) if len(one["top_ids"]) > 1]
        if len(examples) < 2:
            raise ArgumentError("there are too few answers to learn from. Raise --tokens.")
        held_out = max(1, int(len(examples) * _HELD_OUT_SHARE))
        if self.threads:
            torch.set_num_threads(self.threads)
        fitter = self._new_fitter(writer.shape, examples[held_out:], device)
        name = "-".join(str(part) for part in (len(examples), self.epochs, self.mlp_size) if part)
        fitter.fit(
            examples[held_out:],
            self.epochs,
            self.work / f"head-{name}.pt",
            lambda step, steps, loss: report("Training", step, steps, f"loss {loss:.2f}"),
        )
        agreement = fitter.agreement(examples[:held_out])
        fitter.finish().save(self.out)
        return agreement

    def _claim_folder(self) -> None:
        """Prepares the output folder, or raises if that would replace anything.

        Earlier examples are reused only if the settings would generate the same ones.
        """
        settings = {
            "format": _WORK_FORMAT,
            "model": str(self.model_folder.resolve()),
            "prompts": hashlib.sha256(json.dumps(self.prompts).encode()).hexdigest(),
            "--max-tokens": self.max_tokens,
            "--temperature": self.temperature,
        }
        path = self.work / "settings.json"
        if any(self.work.glob("examples-*.pt")):
            earlier = read_json(path)
            if changed := [name for name in settings if earlier.get(name) != settings[name]]:
                raise ArgumentError(
                    f"{self.out} was started with another {changed[0]}. Use a new folder."
                )
            return
        if self.out.exists() and any(entry != self.work for entry in self.out.iterdir()):
            raise ArgumentError(f"{self.out} is not empty. Use a new folder.")
        self.work.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))

    def _new_fitter(self, shape: dict[str, Any], examples: list[Example], device: str) -> Fitter:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "rope_theta": _ROPE_THETA,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            **shape,
            "intermediate_size": self.mlp_size or shape["intermediate_size"],
        }
        embedding = self._read_token_matrix(shape["vocab_size"], outputs=False)
        outputs = self._read_token_matrix(shape["vocab_size"], outputs=True)
        vocabulary = choose_vocabulary(examples, shape["vocab_size"])
        torch.manual_seed(0)
        return Fitter(Head(config, embedding, vocabulary), examples, outputs[vocabulary], device)

    def _read_token_matrix(self, vocab_size: int, outputs: bool) -> Tensor:
        """Reads through the core, which knows every layout and quantisation of a checkpoint."""
        floats = _core.read_token_matrix(os.fsencode(self.model_folder), outputs)
        return torch.frombuffer(floats, dtype=torch.float32).view(vocab_size, -1)
