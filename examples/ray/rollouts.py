"""Spreads problems over Ray actors that each hold a Generator, and then updates their weights.

pip install . ray
python examples/ray/rollouts.py MODEL NEW_WEIGHTS_FOLDER

Ray's ActorPool hands each batch to an actor that is free. A problem's seed goes with the problem,
so the results are those of one process, whichever actor got it.
"""

import json
import sys

import ray
from ray.util import ActorPool

import reasoning_core as rc

PROBLEMS = [f"What is {number} times 7?" for number in range(12)]
ACTORS = 2
PROBLEMS_IN_BATCH = 3
GROUP = 4


class Worker:
    def __init__(self, model: str) -> None:
        self.gen = rc.Generator(model, threads=1, kv_cache="1GiB")

    def roll_out(self, numbers: list[int]) -> list[rc.Completion]:
        """Returns a group of rollouts for each of these problems."""
        repeated = [number for number in numbers for _ in range(GROUP)]
        return self.gen.generate_many(
            [[{"role": "user", "content": PROBLEMS[number]}] for number in repeated],
            per_prompt=[{"seed": number} for number in repeated],
            max_tokens=24,
            temperature=0.7,
            logprobs_mode="processed",
        )

    def update(self, folder: str, version: int) -> None:
        """Every machine must see the folder. Arrays from ray.put() would do as well."""
        self.gen.update_weights(folder, version=version)


def roll_out_all(actors: list[ray.actor.ActorHandle]) -> list[rc.Completion]:
    numbers = list(range(len(PROBLEMS)))
    batches = [numbers[at : at + PROBLEMS_IN_BATCH] for at in numbers[::PROBLEMS_IN_BATCH]]
    done = ActorPool(actors).map(lambda actor, batch: actor.roll_out.remote(batch), batches)
    return [rollout for batch in done for rollout in batch]


def show(rollouts: list[rc.Completion]) -> None:
    for one in rollouts:
        fields = {"ids": one.token_ids, "logprobs": one.logprobs, "versions": one.weight_versions}
        print(json.dumps(fields))


if __name__ == "__main__":
    model, new_weights = sys.argv[1:]
    ray.init(include_dashboard=False)  # With RAY_ADDRESS set, this joins that cluster.
    # On GPUs, ask for num_gpus=1. Otherwise num_cpus should be the Generator's threads.
    remote_worker = ray.remote(num_cpus=1)(Worker)
    actors = [remote_worker.remote(model) for _ in range(ACTORS)]
    show(roll_out_all(actors))
    ray.get([actor.update.remote(new_weights, 1) for actor in actors])
    show(roll_out_all(actors))
