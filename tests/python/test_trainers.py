"""Other people's trainers and schedulers: TRL's GRPO, and the example for Ray."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import datasets
import peft
import pytest
import torch
import transformers
import trl
from checkpoints import TEMPLATE, changed, edit_json, random_model, save
from routers import rerun_with_ray
from stores import IS_ISOLATED

import reasoning_core as rc
from reasoning_core.trl import RolloutFunc

CHATS = [[{"role": "user", "content": text}] for text in ("Why?", "How so?")]


def train(folder, rollout, prompts, out, settings=None, **more):
    """Returns each step's rollouts, and how far their log-probabilities are from the trainer's."""
    steps = []

    def checked(prompts, trainer):
        before = {name: one.clone() for name, one in trainer.model.state_dict().items()}
        result = rollout(prompts, trainer)
        assert all(one.equal(before[name]) for name, one in trainer.model.state_dict().items())
        rows = zip(
            *map(result.get, ("prompt_ids", "completion_ids", "logprobs", "env_mask")), strict=True
        )
        steps.append((result, max(gap(trainer, *row) for row in rows)))
        return result

    config = trl.GRPOConfig(
        out,
        max_steps=3,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=8,
        temperature=0.7,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings or {},
    )
    data = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<unk>")
    trainer = trl.GRPOTrainer(
        str(folder),
        lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        config,
        data,
        processing_class=tokenizer,
        rollout_func=checked,
        **more,
    )
    trainer.train()
    return steps


@torch.no_grad()
def gap(trainer, prompt, ids, logprobs, mask):
    logits = trainer.model(torch.tensor([prompt + ids]), use_cache=False).logits[0]
    own = (logits[len(prompt) - 1 : -1] / 0.7).log_softmax(-1)[range(len(ids)), ids]
    return ((own - torch.tensor(logprobs)) * torch.tensor(mask)).abs().max().item()


def test_grpo_samples_from_the_policy_that_it_trains(folder, tmp_path):
    edit_json(folder / "generation_config.json", do_sample=True, top_k=3, repetition_penalty=2.0)
    with rc.Generator(folder) as gen:
        steps = train(folder, RolloutFunc(gen), CHATS, tmp_path)
        assert gen.stats().weight_version == 2
        assert steps[0][0]["prompt_ids"][0] in [gen.tokenize(chat) for chat in CHATS]
        gen.update_weights(folder)
        gen.update_weights = lambda *_, **__: None
        stale = train(folder, RolloutFunc(gen), CHATS, tmp_path)
    assert max(found for _, found in steps) < 0.03 < 0.3 < stale[-1][1]
    assert len({tuple(ids) for result, _ in steps for ids in result["completion_ids"]}) == 12


def test_grpo_with_an_adapter_and_sleep(tiny_folder, tmp_path):
    adapter = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    with rc.Generator(tiny_folder) as gen:
        rollout = RolloutFunc(gen, sleeps=True)
        steps = train(tiny_folder, rollout, ["Why?", "How so?"], tmp_path, peft_config=adapter)
        assert gen.stats().asleep
    assert max(found for _, found in steps) < 0.03


def test_grpo_does_not_train_on_what_a_budget_forced(tiny_folder, tmp_path):
    thinking = rc.Thinking(budget=2, open="", close="a", wrap_up="")
    with rc.Generator(tiny_folder) as gen:
        steps = train(tiny_folder, RolloutFunc(gen, thinking=thinking), CHATS, tmp_path)
    assert steps[-1][0]["env_mask"][0][:4] == [1, 1, 0, 1]


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_a_tied_embedding_leaves_the_head_alone(tmp_path):
    folder = save(random_model(tie_word_embeddings=True), tmp_path / "tied")
    adapter = peft.LoraConfig(target_modules=["embed_tokens"])
    with rc.Generator(folder) as gen:
        steps = train(folder, RolloutFunc(gen), CHATS, tmp_path, peft_config=adapter)
    assert max(found for _, found in steps) < 0.03


def test_a_base_model_stops_at_its_template_s_end_of_turn(folder, tmp_path):
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE.replace("</s>", "<|b|>"))
    with rc.Generator(folder) as gen:
        steps = train(folder, RolloutFunc(gen, logit_bias={4: 100}), CHATS, tmp_path)
        assert steps[0][0]["completion_ids"] == [[4]] * 4
        with pytest.raises(rc.ArgumentError, match="generation_kwargs"):
            train(folder, RolloutFunc(gen), CHATS, tmp_path, {"generation_kwargs": {"top_k": 1}})


@pytest.mark.slow
def test_two_ray_actors_give_the_results_of_one_process(tiny_folder, tmp_path):
    if not IS_ISOLATED:
        rerun_with_ray("ray", __file__, "ray_actors", tmp_path)
        return
    example = Path(__file__).parents[2] / "examples/ray/rollouts.py"
    new = save(changed(random_model()), tmp_path)
    printed = subprocess.check_output([sys.executable, example, tiny_folder, new], text=True)
    found = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    names = runpy.run_path(example)
    numbers = list(range(len(names["PROBLEMS"])))
    expected = [
        {"ids": one.token_ids, "logprobs": one.logprobs, "versions": [version] * len(one.logprobs)}
        for version, folder in enumerate([tiny_folder, new])
        for one in names["Worker"](folder).roll_out(numbers)
    ]
    assert found == expected
    assert len({tuple(one["ids"]) for one in found}) == 96
