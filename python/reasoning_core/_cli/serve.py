"""`reasoning-core serve`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from .. import ArgumentError, Generator, ModelError, ValueHead, _checks
from . import specs
from .arguments import Model
from .keys import KEY_VARIABLE, gather_keys
from .loading import Loading, with_loading_options
from .view import printable


@with_loading_options
def serve(
    loading: Loading,
    model: Model,
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str | None, Option(help="The model's, for clients. Default: MODEL.")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help=f"Each has its own namespace. May be repeated, or set in {KEY_VARIABLE}."),
    ] = None,
    api_keys: Annotated[
        Path | None, Option(help="A file with a key and its namespace on each line.")
    ] = None,
    limit: Annotated[
        list[str] | None,
        Option(help="Such as n=16, queue=256 or body_bytes=1MiB. May be repeated."),
    ] = None,
    value_head: Annotated[Path | None, Option(help="Offers it as the scorer value-head.")] = None,
    cors_origin: Annotated[
        list[str] | None,
        Option(
            help="A site whose pages may call it, such as https://example.com. May be repeated."
        ),
    ] = None,
    worker_name: Annotated[
        str | None, Option(help="It goes into the ids of trees. By default it is drawn anew.")
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(help="info has each request, and warning only those that fail."),
    ] = "info",
    drain_seconds: Annotated[int, Option(min=0, help="What requests get after SIGTERM.")] = 300,
    role: Annotated[
        Literal["both", "prefill", "decode"], Option(help="The last two need --remote-cache.")
    ] = "both",
    prefill: Annotated[
        list[str] | None, Option(help="For --role decode: a prefill worker's URL. May be repeated.")
    ] = None,
    prefill_key: Annotated[
        str | None,
        Option(envvar="REASONING_CORE_PREFILL_KEY", help="The prefill workers' API key."),
    ] = None,
    thinking_budget: specs.Budget = None,
    governors: specs.Governors = None,
    reward_model: specs.Rewards = None,
    admin_key: Annotated[
        str | None,
        Option(envvar="REASONING_CORE_ADMIN_KEY", help="It turns on the routes for trainers."),
    ] = None,
    weights_dir: Annotated[
        Path | None, Option(help="Trainers may update the weights from within this folder.")
    ] = None,
) -> None:
    """Serve a model to OpenAI's clients, with remote trees and a page that shows searches."""
    from ..server import Limits, _logging, _running, create_app, create_prefill_app
    from ..server._app import checked_origins
    from ..server._training import checked_weights_dir
    from ..server._trees import checked_worker_name

    if role != "both" and not loading.remote_cache:
        raise ArgumentError(f"--role {role} needs --remote-cache, through which the pages go")
    if (role == "decode") != bool(prefill):
        raise ArgumentError("--role decode and --prefill URL go together")
    if role == "prefill" and api_keys:
        raise ArgumentError("a prefill worker trusts its callers, so give it its own --api-key")
    if any(map(os.path.isfile, [*(api_key or ()), prefill_key or "", admin_key or ""])):
        raise ArgumentError("a key names a file. Give the key itself, or use --api-keys.")
    if role == "prefill" and reward_model:
        raise ArgumentError("a prefill worker runs no searches, so it needs no --reward-model")
    trainers = {
        "admin_key": admin_key,
        "weights_dir": checked_weights_dir(weights_dir, bool(admin_key)),
    }
    keys = gather_keys(api_key or [], api_keys)
    limits = Limits(**dict(_limit(one, list(vars(Limits()))) for one in limit or ()))
    limits = _running.with_room_for_connections(limits)
    scorers = {"value-head": ValueHead(value_head)} if value_head else {}
    defaults = specs.governing(thinking_budget, governors)
    origins, worker = checked_origins(cors_origin or ()), checked_worker_name(worker_name)
    _logging.configure(log_level)
    with (
        _running.bind(host, port) as bound,
        specs.reward_scorers(reward_model, loading) as rewards,
        loading.load(model) as gen,
    ):
        common: Any = {"model": name or model, "limits": limits, **trainers}
        if role == "prefill":
            app = create_prefill_app(gen, api_keys=list(keys) if keys else None, **common)
        else:
            common |= {"prefill_workers": prefill or (), "prefill_key": prefill_key, **defaults}
            common |= {"cors_origins": origins, "worker_name": worker}
            app = create_app(gen, api_keys=keys, scorers={**scorers, **rewards}, **common)
        address, port = bound.getsockname()[:2]
        if keys is None and _running.is_loopback(address):
            _running.allow_only_local_names(app)
        elif keys is None:
            print(
                "warning: anyone who can reach this port can use it; see --api-key", file=sys.stderr
            )
        if role != "prefill":
            _warn_if_it_cannot_chat(gen)
        _running.listen(bound)
        shown = f"[{address}]" if ":" in address else address
        print(f"Serving {name or model} at http://{shown}:{port}", file=sys.stderr, flush=True)
        _running.run(app, gen, bound, limits, drain_seconds)


def _warn_if_it_cannot_chat(gen: Generator) -> None:
    try:
        gen.tokenize([{"role": "user", "content": "?"}])
    except (ArgumentError, ModelError) as error:
        print(f"warning: {printable(str(error))}", file=sys.stderr)


def _limit(setting: str, known: list[str]) -> tuple[str, Any]:
    """Parses one --limit option, such as n=16, into its name and its value."""
    name, _, text = setting.partition("=")
    name = name.strip().replace("-", "_")
    if name not in known:
        raise ArgumentError(f"unknown limit {name!r}. {_checks.hint(name, known)}")
    if name.endswith("_bytes"):
        return name, _checks.size(name, text)
    try:
        return name, float(text) if name.endswith("_seconds") else int(text)
    except ValueError:
        raise ArgumentError(f"expected such as {name}=16, got {setting!r}") from None
