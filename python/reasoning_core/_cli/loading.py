"""The options of every command that loads a model."""

import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal

from typer import Option

from .. import Generator
from .view import printable


@dataclasses.dataclass
class Loading:
    device: Annotated[
        str, Option(help="cpu, cuda, or such as cuda:1 or cuda:0,1. auto prefers a GPU.")
    ] = "auto"
    threads: Annotated[int | None, Option(min=1, help="Default: the cores available.")] = None
    kv_cache: Annotated[str | None, Option(help="Such as 2GiB. Default: it fits the device.")] = (
        None
    )
    host_cache: Annotated[str | None, Option(help="For pages that leave a GPU.")] = None
    disk_cache: Annotated[str | None, Option(help="A folder that keeps pages for later.")] = None
    disk_cache_size: Annotated[str, Option(help="The most that it holds.")] = "16GiB"
    remote_cache: Annotated[
        str | None,
        Option(envvar="REASONING_CORE_REMOTE_CACHE", help="valkey://HOST or mooncake://HOST."),
    ] = None
    weights: Annotated[
        Literal["auto", "int8", "int4"], Option(help="Fewer bits are faster and less exact.")
    ] = "auto"
    kv_dtype: Annotated[Literal["auto", "int8"], Option(help="int8 is half the size.")] = "auto"
    operands: Annotated[
        Literal["auto", "float16", "bfloat16"], Option(help="What a GPU's products multiply.")
    ] = "auto"
    speculation: Annotated[
        Literal["auto", "off", "suffix", "draft"], Option(help="Which drafters guess ahead.")
    ] = "auto"
    draft: Annotated[str | None, Option(help="A smaller model or an EAGLE-3 head.")] = None
    adapter: Annotated[str | None, Option(help="A LoRA adapter to merge into the model.")] = None

    def load(self, model: str) -> Generator:
        with warnings.catch_warnings(record=True) as caught:
            generator = Generator(model, **dataclasses.asdict(self))
        for warning in caught:
            print(f"warning: {printable(str(warning.message))}", file=sys.stderr)
        return generator


def with_loading_options(
    command: Callable[..., None], without: Collection[str] = ()
) -> Callable[..., None]:
    """Adds the loading options to a command whose first parameter is a Loading.

    Typer sees the fields of Loading, except those in `without`, as the command's last options.
    """
    _, *own = inspect.signature(command).parameters.values()
    fields = inspect.signature(Loading).parameters
    shared = {name: field for name, field in fields.items() if name not in without}

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(Loading(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [*own, *shared.values()]
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
