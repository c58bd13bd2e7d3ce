"""Groups of rollouts for reinforcement learning, as GRPO uses them.

A group shares its prompt's KV, and all groups share batches. The log-probabilities are exact: the
same tokens scored later, in any batch, give the same bits.
"""

import itertools
import statistics

import reasoning_core as rc
from reasoning_core import search

PROBLEMS = {"What is 7 + 8?": "15", "What is 12 times 3?": "36"}
GROUP = 8

with rc.Generator("HuggingFaceTB/SmolLM2-135M-Instruct") as gen:
    prompts = [[{"role": "user", "content": question}] for question in PROBLEMS]
    # Repeats of a prompt take successive indices, and so differ.
    rollouts = gen.generate_many(
        [prompt for prompt in prompts for _ in range(GROUP)],
        # A model's config may ask for filters or a penalty. The log-probabilities are those of the
        # plain distribution, so the samples have to come from it too.
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        repetition_penalty=1,
        presence_penalty=0,
        frequency_penalty=0,
        max_tokens=32,
        thinking=rc.Thinking(budget=16),
        seed=0,
    )

for number, (question, expected) in enumerate(PROBLEMS.items()):
    group = rollouts[number * GROUP : (number + 1) * GROUP]
    rewards = [
        float(search.same_answer(expected, search.extract_answer(one.text))) for one in group
    ]
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1
    print(question)
    for rollout, reward in zip(group, rewards, strict=True):
        # A token that a budget fed was not the policy's choice, so it stays out of the loss.
        chosen = list(itertools.compress(rollout.logprobs, rollout.loss_mask))
        advantage = (reward - mean) / spread
        print(
            f"  advantage {advantage:+.2f}, {len(chosen)} tokens, log-probability {sum(chosen):.2f}"
        )
