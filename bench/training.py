"""Measures what a trainer pays: an update of the weights, and the rollouts of TRL's GRPO.

python bench/training.py update MODEL
python bench/training.py grpo MODEL [--plot docs/grpo.svg]
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import torch
import transformers

import reasoning_core as rc
from reasoning_core import _hub, _svg
from reasoning_core.trl import RolloutFunc

TOPICS = "rain trains bread Rome owls chess tea the-moon bees maps salt music".split()  # noqa: SIM905


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def extra_bytes_of(work: Callable[[], object]) -> int:
    """Returns how far the process's peak memory rises during `work`, from Linux's own count."""

    def read(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before


def measure_update(folder: Path, dtype: torch.dtype, weights: Any, rounds: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for tensor in model.parameters():
        tensor.data = tensor.data.clone()  # A trained tensor is in memory, and not a mapped file.
    with tempfile.TemporaryDirectory() as saved:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(saved)

        def save_and_reopen() -> None:
            model.save_pretrained(saved)
            rc.Generator(saved, weights=weights).close()

        save_and_reopen()
        with rc.Generator(saved, weights=weights) as gen:

            def update() -> None:
                gen.update_weights(model.named_parameters())

            extra = extra_bytes_of(update)
            times = [(seconds_of(update), seconds_of(save_and_reopen)) for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    largest = max(tensor.nbytes for tensor in model.parameters())
    print(
        f"{dtype} into {weights}: update {ours:.3f} s, save and reopen {theirs:.3f} s, ratio "
        f"{statistics.median(a / b for a, b in times):.2f}; extra memory {extra / 2**20:.1f} MiB, "
        f"largest tensor {largest / 2**20:.0f} MiB"
    )


def short_words(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """The reward is the share of an answer's words that have at most four letters."""
    answers = (re.findall(r"\w+", messages[0]["content"]) for messages in completions)
    return [sum(len(word) <= 4 for word in words) / max(1, len(words)) for words in answers]


class MeasuredRollouts:
    """Wraps the adapter. Each step also times the trainer's own generation for the same prompts."""

    def __init__(self, gen: rc.Generator) -> None:
        self._rollout = RolloutFunc(gen)
        self.seconds: list[tuple[float, float]] = []
        self.ratios: list[float] = []
        self.rewards: list[float] = []

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        start = time.perf_counter()
        result = self._rollout(prompts, trainer)
        ours = time.perf_counter() - start
        ids = result["prompt_ids"]
        theirs = seconds_of(
            lambda: trainer._generate_single_turn(ids, None, trainer.num_generations)
        )
        self.seconds.append((ours, theirs))
        texts = trainer.processing_class.batch_decode(
            result["completion_ids"], skip_special_tokens=True
        )
        self.rewards.append(statistics.fmean(short_words([[{"content": text}] for text in texts])))
        rows = zip(ids, result["completion_ids"], result["logprobs"], strict=True)
        self.ratios += [importance_ratio(trainer, *row) for row in rows]
        step = f"step {len(self.rewards)}: reward {self.rewards[-1]:.2f}"
        print(f"{step}, {ours:.2f} s, transformers {theirs:.2f} s", flush=True)
        return result


@torch.no_grad()
def importance_ratio(
    trainer: Any, prompt: list[int], ids: list[int], sampled: list[float]
) -> float:
    """Returns the trainer's probability of a whole completion, over the engine's."""
    logits = trainer.model(torch.tensor([prompt + ids]), use_cache=False).logits[0]
    logprobs = (logits[len(prompt) - 1 : -1] / trainer.temperature).log_softmax(-1)
    return float((logprobs[range(len(ids)), ids].sum() - sum(sampled)).exp())


def measure_grpo(folder: Path, steps: int, plot: Path | None) -> None:
    import datasets
    import trl

    questions = [f"Tell me about {topic.replace('-', ' ')}." for topic in TOPICS]
    data = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": one}]} for one in questions]
    )
    with tempfile.TemporaryDirectory() as out, rc.Generator(folder) as gen:
        config = trl.GRPOConfig(
            out,
            max_steps=steps,
            learning_rate=1e-5,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=64,
            temperature=0.7,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": torch.float32},
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        measured = MeasuredRollouts(gen)
        trl.GRPOTrainer(str(folder), short_words, config, data, rollout_func=measured).train()
    ours, theirs = map(statistics.median, zip(*measured.seconds, strict=True))
    speedups = [b / a for a, b in measured.seconds]
    first, last = (statistics.fmean(part) for part in (measured.rewards[:5], measured.rewards[-5:]))
    print(f"reward: {first:.2f} in the first 5 steps, and {last:.2f} in the last 5")
    ratios = measured.ratios
    print(f"importance ratios of {len(ratios)} sequences: {min(ratios):.3f} to {max(ratios):.3f}")
    print(
        f"a step's rollouts: {ours:.2f} s with the update, transformers {theirs:.2f} s; median "
        f"ratio {statistics.median(speedups):.1f}, from {min(speedups):.1f} to {max(speedups):.1f}"
    )
    if plot:
        plot.write_text(curve(measured.rewards))


def curve(rewards: list[float]) -> str:
    """Draws the mean reward at each step, as SVG."""

    def place(step: float, reward: float) -> tuple[int, int]:
        return round(50 + 430 * (step - 1) / (len(rewards) - 1)), round(200 - 180 * reward)

    line = " ".join("{},{}".format(*place(*point)) for point in enumerate(rewards, 1))
    parts = []
    for level in (0, 0.25, 0.5, 0.75, 1):
        _, y = place(1, level)
        parts += [f'<path d="M50 {y}H480" stroke="#ddd"/>', _svg.text(42, y + 4, str(level), "end")]
    for step in range(5, len(rewards) + 1, 5):
        parts.append(_svg.text(place(step, 0)[0], 216, str(step)))
    parts.append(_svg.text(265, 234, "mean reward at each step of GRPO"))
    parts.append(f'<polyline points="{line}" fill="none" stroke="#1f6fb2" stroke-width="2"/>')
    return _svg.document(500, 240, parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["update", "grpo"])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    folder = _hub.resolve(given.model)
    if given.what == "grpo":
        measure_grpo(folder, given.steps, given.plot)
        return
    for dtype, weights in [
        (torch.bfloat16, "auto"),
        (torch.float32, "auto"),
        (torch.bfloat16, "int8"),
        (torch.bfloat16, "int4"),
    ]:
        measure_update(folder, dtype, weights, given.rounds)


if __name__ == "__main__":
    main()
