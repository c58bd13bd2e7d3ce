"""OpenVINO GenAI's continuous batching, in which branches share their prefix through its cache."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from worker import Tokens, serve


class OpenVino:
    def __init__(self, model: str, threads: int, kind: str, kv: str, store: str) -> None:
        exported = Path(store) / f"openvino-{kind}"
        if not (exported / "openvino_tokenizer.xml").exists():
            exporter = Path(sys.executable).with_name("optimum-cli")
            task = ["--task", "text-generation-with-past", "--weight-format", kind]
            subprocess.run(
                [exporter, "export", "openvino", "-m", model, *task, exported], check=True
            )
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 2  # GiB
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = 1024
        properties = {
            "INFERENCE_NUM_THREADS": threads,
            "KV_CACHE_PRECISION": getattr(openvino.Type, kv),
        }
        self._pipeline = genai.ContinuousBatchingPipeline(exported, scheduler, "CPU", properties)
        self._ids = itertools.count()

    def _generate(self, prompts: list[Tokens], tokens: int) -> tuple[list[Tokens], float]:
        """The seconds are for `tokens` steps, at the pace of those after the first."""
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        handles = [
            self._pipeline.add_request(next(self._ids), openvino.Tensor(np.array([prompt])), config)
            for prompt in prompts
        ]
        # The first step also computes each prompt's last, partly filled block again.
        while not all(handle.can_read() for handle in handles):
            self._pipeline.step()
        start = time.perf_counter()
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        seconds = (time.perf_counter() - start) * tokens / max(tokens - 1, 1)
        outputs = [handle.read_all()[0].generated_ids for handle in handles]
        if any(len(output) != tokens for output in outputs):
            sys.exit("a request ended early")
        return [prompt + output for prompt, output in zip(prompts, outputs, strict=True)], seconds

    def sample(
        self, prompt: Tokens, count: int, seed: int, max_tokens: int, end: int, **sampling: float
    ) -> tuple[list[Tokens], int]:
        config = genai.GenerationConfig(
            stop_token_ids={end},
            do_sample=True,
            num_return_sequences=count,
            max_new_tokens=max_tokens,
            rng_seed=seed,
            **sampling,
        )
        (result,) = self._pipeline.generate([openvino.Tensor(np.array([prompt]))], [config])
        replies = result.m_generation_ids
        if len(replies) != count:
            sys.exit("a request was dropped")
        return replies, sum(map(len, replies))

    def copy(self, branch: Tokens) -> Tokens:
        """Its attention reads each sequence by itself, so a last page of its own is enough."""
        return [*branch, 100 + next(self._ids)]

    def prepare(self, positions: int, branches: int) -> None:
        pass

    def open(self, prompt: Tokens) -> Tokens:
        self._generate([prompt], 1)
        return prompt

    def grow(
        self, parents: list[Tokens], firsts: Tokens, tokens: int
    ) -> tuple[list[Tokens], float]:
        return self._generate([[*parent, first] for parent in parents for first in firsts], tokens)

    def retire(self, parents: list[Tokens]) -> None:
        pass

    def drop(self, branches: list[Tokens]) -> None:
        pass


serve(OpenVino)
