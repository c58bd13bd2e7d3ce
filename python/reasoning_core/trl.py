"""Makes a Generator the rollout engine of TRL's GRPOTrainer. It imports neither TRL nor PyTorch."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any, Unpack

from . import Generator, Options

__all__ = ["RolloutFunc"]


class RolloutFunc:
    """Pass this as the trainer's `rollout_func`.

    It updates `gen` with the trainer's weights whenever those have changed, and samples as the
    trainer's config says. It returns the log-probabilities of the distribution that it sampled
    from, and masks the tokens that a governor forced.

    Args:
        gen: This has the model that the trainer trains.
        sleeps: If this is true, `gen` gives up all its memory between rollouts, for a trainer on
            the same GPU.
        options: These go to every request, and override the trainer's.
    """

    def __init__(self, gen: Generator, *, sleeps: bool = False, **options: Unpack[Options]) -> None:
        self._gen = gen
        self._sleeps = sleeps
        self._options = options
        self._calls = 0
        # These are the trainer's state and its step when `gen` last got the weights.
        self._synced: tuple[object, int] | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        ids = [_token_ids(prompt, trainer) for prompt in prompts]
        with self._with_weights_of(trainer):
            results = self._gen.generate_many(ids, **(self._sampling(trainer) | self._options))
        return {
            "prompt_ids": ids,
            "completion_ids": [result.token_ids for result in results],
            "logprobs": [result.logprobs for result in results],
            "env_mask": [result.loss_mask for result in results],
        }

    @contextlib.contextmanager
    def _with_weights_of(self, trainer: Any) -> Iterator[None]:
        # Each call of train() makes a new state, and may have loaded a checkpoint.
        state, step = trainer.state, trainer.state.global_step
        if self._synced is None or self._synced[0] is not state or self._synced[1] != step:
            model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
            with _whole_tensors(model) as tensors:
                self._gen.update_weights(tensors, version=step)
            self._synced = state, step
        self._gen.wake()
        yield
        if self._sleeps:
            self._gen.sleep(keep_weights=False)
            self._synced = None

    def _sampling(self, trainer: Any) -> Options:
        """Sets every filter and penalty, so that none comes from the model's generation_config."""
        args = trainer.args
        self._calls += 1
        origin = (
            args.seed,
            trainer.accelerator.process_index,
            trainer.state.global_step,
            self._calls,
        )
        return {
            "max_tokens": args.max_completion_length,
            "temperature": args.temperature,
            "top_k": max(args.top_k or 0, 0),
            "top_p": args.top_p,
            "min_p": args.min_p or 0,
            "repetition_penalty": args.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop_token_ids": [trainer.processing_class.eos_token_id],
            "seed": int.from_bytes(hashlib.sha256(repr(origin).encode()).digest()[:6]),
            "logprobs_mode": "processed",
        }


def _token_ids(prompt: Any, trainer: Any) -> list[int]:
    """Tokenises with the trainer's own tokenizer and template, which it may have changed."""
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    rendered = tokenizer.apply_chat_template(
        prompt,
        tools=trainer.tools or None,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        return_dict=True,
        **trainer.chat_template_kwargs,
    )
    return list(rendered["input_ids"])


@contextlib.contextmanager
def _whole_tensors(model: Any) -> Iterator[dict[str, Any]]:
    """Yields the model's tensors by their plain names, with any adapter of PEFT's merged in."""
    if not hasattr(model, "peft_config"):
        yield model.state_dict()
        return
    # Unmerging subtracts what was added, which rounds. So the frozen weights are set aside instead.
    tuned = [module.get_base_layer() for module in model.modules() if hasattr(module, "lora_A")]
    frozen = [(one, one.data) for layer in tuned for one in layer.parameters(recurse=False)]
    for parameter, data in frozen:
        parameter.data = data.clone()
    model.merge_adapter()
    try:
        yield {
            name.replace(".base_layer", "").replace(".modules_to_save.default", ""): tensor
            for name, tensor in model.get_base_model().state_dict().items()
            if ".lora_" not in name and ".original_module" not in name
        }
    finally:
        model.unmerge_adapter()
        for parameter, data in frozen:
            parameter.data = data
