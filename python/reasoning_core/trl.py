"""Makes a Generator the rollout engine of TRL's GRPOTrainer. It imports neither TRL nor PyTorch."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator
from typing import Any, Unpack

from . import ArgumentError, Generator, Options

__all__ = ["RolloutFunc"]


class RolloutFunc:
    """Pass this as the trainer's `rollout_func`.

    Each call updates `gen` with the trainer's weights, and samples as the trainer's config says. It
    returns the log-probabilities of the distribution that it sampled from, and masks the tokens
    that a governor forced.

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

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        # Only the trainer knows how it has changed its template, and when it adds special tokens.
        ids, images, *_ = trainer._tokenize_prompts(prompts)
        _check_is_supported(trainer, images)
        # The step does not show whether the weights have changed, since checkpoints may be loaded.
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        with _whole_tensors(model) as tensors:
            self._gen.update_weights(tensors, version=trainer.state.global_step)
        self._gen.wake()
        results = self._gen.generate_many(ids, **(self._sampling(trainer) | self._options))
        if self._sleeps:
            self._gen.sleep(keep_weights=False)
        return {
            "prompt_ids": ids,
            "completion_ids": [result.token_ids for result in results],
            "logprobs": [result.logprobs for result in results],
            "env_mask": [result.loss_mask for result in results],
        }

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
            # These include the template's end of turn, which a base model does not stop at.
            "stop_token_ids": trainer.eos_token_ids,
            "seed": int.from_bytes(hashlib.sha256(repr(origin).encode()).digest()[:6]),
            "logprobs_mode": "processed",
        }


def _check_is_supported(trainer: Any, images: object) -> None:
    if images:
        raise ArgumentError("a prompt has an image, and the engine reads only text")
    if trainer.tools:
        raise ArgumentError(
            "the trainer has tools, whose loop in TRL does not call rollout_func. For rollouts "
            "with tools, write a rollout_func that returns each path's node.trajectory()."
        )
    if trainer.args.generation_kwargs:
        raise ArgumentError(
            "the config's generation_kwargs are for other engines. Give them to RolloutFunc as "
            "options, such as min_tokens=8."
        )


@contextlib.contextmanager
def _whole_tensors(model: Any) -> Iterator[dict[str, Any]]:
    """Yields the model's tensors by their plain names, with any adapter of PEFT's merged in."""
    if not hasattr(model, "peft_config"):
        yield model.state_dict()
        return
    # Each layer merges into a copy of its own. Unmerging would round the frozen weights, and a
    # merge into an embedding would change the head that is tied to it.
    tuned = [module.get_base_layer() for module in model.modules() if hasattr(module, "lora_A")]
    frozen = [(layer, *named) for layer in tuned for named in layer.named_parameters(recurse=False)]
    for layer, name, parameter in frozen:
        setattr(layer, name, copy.deepcopy(parameter))
    try:
        model.merge_adapter()
        yield {
            name.replace(".base_layer", "").replace(".modules_to_save.default", ""): tensor
            for name, tensor in model.get_base_model().state_dict().items()
            if ".lora_" not in name and ".original_module" not in name
        }
    finally:
        model.unmerge_adapter()
        for layer, name, parameter in frozen:
            setattr(layer, name, parameter)
