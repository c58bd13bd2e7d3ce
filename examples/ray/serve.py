"""Two workers on Ray Serve, where the header x-session-id keeps a tree on its worker.

pip install '.[serve]' 'ray[serve]'
python examples/ray/serve.py MODEL keys.json
"""

import json
import sys
from pathlib import Path

from fastapi import FastAPI
from ray import serve
from ray.serve.config import RequestRouterConfig

import reasoning_core as rc
from reasoning_core.server import create_app

model, keys = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())


def build_app() -> FastAPI:
    """Ray calls this in each worker, so each loads a model of its own."""
    return create_app(rc.Generator(model, kv_cache="2GiB"), api_keys=keys)


@serve.deployment(
    num_replicas=2,  # On GPUs, add ray_actor_options={"num_gpus": 1}.
    max_ongoing_requests=4096,  # The engine has a queue of its own, and fills its batch from it.
    request_router_config=RequestRouterConfig(
        request_router_class="ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
        request_router_kwargs={"num_fallback_replicas": 0},  # No other worker has the tree.
    ),
)
@serve.ingress(build_app)
class Worker:
    pass


serve.run(Worker.bind(), blocking=True)
