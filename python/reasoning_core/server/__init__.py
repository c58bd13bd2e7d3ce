"""An OpenAI-compatible server, to run with `reasoning-core serve` or to mount in an app."""

from .._errors import missing_extra

try:
    from ._app import create_app, create_prefill_app
except ModuleNotFoundError as error:
    raise missing_extra("the server", "serve", error) from None
from ._limits import Limits

__all__ = ["Limits", "create_app", "create_prefill_app"]
