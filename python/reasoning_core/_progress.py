"""Shows on stderr how far the loading of a large model has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

QUIET_SECONDS = 3.0


@contextmanager
def loading_bar() -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share loaded. A quick load shows nothing.

    The bar is the one that shows downloads, so HF_HUB_DISABLE_PROGRESS_BARS=1 hides both.
    """
    start = time.monotonic()
    bar: Any = None
    with ExitStack() as stack:

        def show(share: float) -> None:
            nonlocal bar
            if time.monotonic() - start < QUIET_SECONDS:
                return
            percent = int(100 * share)
            if bar is None:
                bar = stack.enter_context(_new_bar(percent))
            bar.update(percent - bar.n)

        yield show


def _new_bar(percent: int) -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    layout = "Loading weights: {percentage:3.0f}%|{bar}| {remaining} left"
    bar: Any = tqdm
    return bar(total=100, initial=percent, bar_format=layout, mininterval=1)
