"""Fits an EAGLE-3 head to examples.

It uses EAGLE-3's training-time test, in which the deeper positions of a draft are fed the head's
own outputs, as they will be when the head drafts.
"""

import dataclasses
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .batches import Piece, deal
from .examples import Example, save_atomically
from .head import Head

DEPTHS = 3
_DEEPER_SHARE = 0.5  # In training, this share of the drafts goes past the first depth.
_LEARNING_RATE = 2e-3
_WIDEST_NARROW_HEAD = 1024  # This lies between the hidden sizes that were tried, 576 and 2,048.
_WEIGHT_DECAY = 0.1
_WARM_UP_STEPS = 20
_COVERAGE = 0.995
_MOST_VOCABULARY = 32_000
_SECONDS_BETWEEN_SAVES = 60


def choose_vocabulary(examples: list[Example], vocab_size: int) -> Tensor:
    """Returns the fewest tokens that cover nearly all of the probability that the model gave."""
    mass = torch.zeros(vocab_size, dtype=torch.float64)
    for example in examples:
        probabilities = example["top_logprobs"].double().exp()
        mass.index_add_(0, example["top_ids"].flatten(), probabilities.flatten())
    ranked = mass.sort(descending=True)
    count = int((ranked.values.cumsum(0) < _COVERAGE * mass.sum()).sum()) + 1
    return ranked.indices[: min(count, _MOST_VOCABULARY)].sort().values


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported())
    return "_bf16" in Path("/proc/cpuinfo").read_text()


@dataclasses.dataclass(frozen=True)
class _Recipe:
    piece_rows: int
    batch_rows: int
    learning_rate: float
    starts_on_own_row: bool


def _recipe(uses_muon: bool, hidden_size: int) -> _Recipe:
    """A head learns best from whole texts in large batches, if few steps take it far enough.

    They do with Muon, or with a narrow head. AdamW moves every weight by about the learning rate,
    which a wide layer cannot bear unless the rate falls with the width. It then needs many more
    steps, so its batches are small, with pieces so short that each batch still mixes several texts.
    """
    is_wide = hidden_size > _WIDEST_NARROW_HEAD
    if is_wide and not uses_muon:
        return _Recipe(192, 768, 1 / hidden_size, starts_on_own_row=True)
    return _Recipe(2048, 3500, _LEARNING_RATE, starts_on_own_row=is_wide)


class Fitter:
    def __init__(
        self, head: Head, examples: list[Example], output_rows: Tensor, device: str
    ) -> None:
        """`output_rows` is the target's output matrix, for the head's vocabulary."""
        self._device = torch.device(device)
        self._bfloat16 = _has_fast_bfloat16(self._device)
        self._recipe = _recipe(self._bfloat16, head.config["hidden_size"])
        self.head = head.to(self._device)
        # The engine shows a head at most this many positions, which is as many as it has ever seen.
        longest = max(len(example["tokens"]) for example in examples)
        head.config["max_position_embeddings"] = min(longest, self._recipe.piece_rows)
        self._draft_ids = torch.where(head.t2d, head.t2d.cumsum(0) - 1, -1)
        # Features differ in size by orders of magnitude, so they are normalised for training.
        # `finish` folds these scales into the head's `fc` layer.
        sample = torch.cat([one["features"][-len(one["top_ids"]) :] for one in examples[:64]])
        sizes = sample.float().square().mean(0).sqrt()
        self._scales = 1 / sizes.clamp(min=sizes.mean().item() / 100 + 1e-6).to(self._device)
        with torch.no_grad():
            centred = output_rows.float() - output_rows.float().mean(0)
            head.lm_head.weight.copy_(centred / (centred.norm(dim=1).mean() + 1e-12))
            if self._recipe.starts_on_own_row:
                head.midlayer.self_attn.attend_to_own_row()
        self._optimisers = self._make_optimisers()

    def _make_optimisers(self) -> list[torch.optim.Optimizer]:
        named = dict(self.head.named_parameters())
        inner = [one for name, one in named.items() if one.dim() == 2 and "lm_head" not in name]
        rest = [one for name, one in named.items() if one.dim() != 2 or "lm_head" in name]
        # Muon needs far fewer steps than AdamW, but is used only where bfloat16 is fast.
        for_inner = (
            torch.optim.Muon(inner, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
            if self._bfloat16
            else torch.optim.AdamW(inner, weight_decay=_WEIGHT_DECAY, fused=True)
        )
        return [for_inner, torch.optim.AdamW(rest, betas=(0.9, 0.99), weight_decay=0, fused=True)]

    def fit(
        self,
        examples: list[Example],
        epochs: int,
        checkpoint: Path,
        report: Callable[[int, int, float], None],
    ) -> None:
        """Trains the head, and resumes from the checkpoint if there is one.

        After each step, `report` gets the steps done, the total number of steps, and the loss.
        """
        batches = [batch for epoch in range(epochs) for batch in self._batches(examples, epoch)]
        saved_at = time.monotonic()
        for step in range(self._restore(checkpoint, len(batches)), len(batches)):
            rate = min((step + 1) / _WARM_UP_STEPS, 1, 1.5 * (1 - step / len(batches)))
            loss, _ = self._evaluate(batches[step], random.Random(step))
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1)
            for optimiser in self._optimisers:
                optimiser.param_groups[0]["lr"] = rate * self._recipe.learning_rate
                optimiser.step()
                optimiser.zero_grad()
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES or step + 1 == len(batches):
                self._save(checkpoint, step + 1, len(batches))
                saved_at = time.monotonic()
            report(step + 1, len(batches), loss.item())

    @torch.no_grad()
    def agreement(self, examples: list[Example]) -> list[float]:
        """Returns how often the head picks the model's likeliest token, at each depth of a draft.

        Each depth is measured as if the draft had been right until then.
        """
        rates = [self._evaluate(batch, None)[1] for batch in self._batches(examples, 0)]
        return [sum(depth) / len(depth) for depth in zip(*rates, strict=False)]

    @torch.no_grad()
    def finish(self) -> Head:
        self.head.fc.weight.mul_(self._scales)
        return self.head

    def _batches(self, examples: list[Example], epoch: int) -> list[list[Piece]]:
        return deal(examples, self._recipe.piece_rows, self._recipe.batch_rows, epoch)

    def _save(self, checkpoint: Path, steps: int, planned: int) -> None:
        states = [one.state_dict() for one in self._optimisers]
        progress = {"steps": steps, "planned": planned}
        save_atomically(
            {**progress, "head": self.head.state_dict(), "optimisers": states}, checkpoint
        )

    def _restore(self, checkpoint: Path, planned: int) -> int:
        """Returns how many of the planned steps are done, though their size may have changed."""
        if not checkpoint.exists():
            return 0
        state: dict[str, Any] = torch.load(checkpoint, self._device, weights_only=True)
        self.head.load_state_dict(state["head"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            # The checkpoint may come from a machine that chose another kind of optimiser.
            if saved["param_groups"][0].keys() == optimiser.param_groups[0].keys():
                optimiser.load_state_dict(saved)
        return int(state["steps"] * planned // state.get("planned", planned))

    def _evaluate(
        self, batch: list[Piece], rng: random.Random | None
    ) -> tuple[Tensor, list[float]]:
        """Returns a batch's loss and, without the `rng` of training, its agreement by depth."""
        texts = [piece.rows() for piece in batch]
        tokens, features, top_ids, top_logprobs, left = (
            torch.cat(part).to(self._device) for part in zip(*texts, strict=True)
        )
        deeper = torch.ones_like(left, dtype=torch.bool)
        if rng:
            drawn = torch.rand(len(left), generator=torch.manual_seed(rng.getrandbits(32)))
            deeper = (drawn < _DEEPER_SHARE).to(self._device)
        wanted = [(left > depth) & (deeper | (depth == 0)) for depth in range(DEPTHS)]
        anchors = [one.nonzero()[:, 0] for one in wanted if one.any()]

        loss, agreement = features.new_zeros((), dtype=torch.float32), []
        with torch.autocast(self._device.type, torch.bfloat16, self._bfloat16):
            lengths = [len(text[0]) for text in texts]
            for depth, logits in enumerate(
                self.head(tokens, features * self._scales, lengths, anchors)
            ):
                ids = self._draft_ids[top_ids[anchors[depth] + depth]]
                probabilities = top_logprobs[anchors[depth] + depth].exp() * (ids >= 0)
                logprobs = functional.log_softmax(logits, 1, dtype=torch.float32).gather(
                    1, ids.clamp(min=0)
                )
                loss = loss - 0.6**depth * (probabilities * logprobs).sum(1).mean()
                if not rng:
                    agreement.append((logits.argmax(1) == ids[:, 0]).float().mean().item())
        return loss, agreement
