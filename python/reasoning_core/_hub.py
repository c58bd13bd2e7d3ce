"""Finds a model's folder, and downloads it if need be."""

import difflib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from . import _checks, _core
from ._errors import ArgumentError, Error, ModelError, ModelNotFoundError
from ._files import read_json

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# This finds a hub id within a web address, or before a trailing slash, tag or revision.
_ID_WITHIN = re.compile(
    r"(?:(?:https?://)?(?:huggingface|hf)\.co/|hf://)?(?P<id>(?!\w+\.co/)\w[\w.-]*/\w[\w.-]*)"
    r"(?:/|[:@?].*|/(?:tree|blob|resolve)/.*)?"
)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tiktoken.model")
_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
Kind = Literal["model", "draft", "reward model", "adapter"]


def resolve(model: str | os.PathLike[str], argument: Kind = "model") -> Path:
    """Returns the local folder for a path or a hub id. `argument` says what it should hold."""
    if not isinstance(model, str | os.PathLike):
        _checks.wrong_type(argument, "a hub id or a folder", model)
    name = os.fsdecode(model)
    if not name or "\0" in name:
        raise ArgumentError(f"{argument} must be a hub id or a folder, got {name!r}")
    # The os.path functions return False where pathlib's raise, as for a name that is too long.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path)
    if os.path.exists(path):  # noqa: PTH110
        raise ArgumentError(
            f"{name} is a file. Give the folder that holds config.json and the .safetensors "
            "files, or a hub id. GGUF is not read."
        )
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name):
        raise ModelNotFoundError(
            f'there is no folder {name!r}, and it is not a hub id ("owner/name").{_guess(name)}'
        )
    cached = None
    try:
        if argument == "adapter":
            return _download_adapter(name)
        cached, gives_rewards = _find_cached(name), argument == "reward model"
        if cached and (_is_head(cached) or _has_settings(cached, gives_rewards)):
            return cached
        return _download(name, gives_rewards)
    except Error:
        raise
    except Exception as error:
        if cached:
            return cached
        raise ModelNotFoundError(_explain(name, error) + _guess(name)) from error


def _shards(folder: Path) -> list[str]:
    """Returns the files that hold the text model, and not those that only serve images."""
    index = folder / _INDEX
    return sorted(_core.needed_shards(os.fsencode(index))) if index.exists() else []


def _find_cached(hub_id: str) -> Path | None:
    """Returns the cached folder of a model if it has enough to run. It uses no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(hub_id, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    weights = [_WEIGHTS] if (folder / _WEIGHTS).exists() else _shards(folder)
    has_weights = weights and all((folder / file).exists() for file in weights)
    has_tokenizer = any((folder / file).exists() for file in _TOKENIZERS)
    return folder if has_weights and (has_tokenizer or _is_head(folder)) else None


def _is_head(folder: Path) -> bool:
    """Returns whether the folder holds an EAGLE-3 head, which has no tokenizer or settings."""
    return _core.is_eagle_config(os.fsencode(folder / "config.json"))


def _has_settings(folder: Path, gives_rewards: bool) -> bool:
    """Returns whether the folder has the tokenizer's settings, a template and sampling defaults.

    If it does not, another program may have downloaded only a part of the model, so the caller asks
    the hub for the rest.
    """
    config = read_json(folder / "tokenizer_config.json")
    has_template = "chat_template" in config or (folder / "chat_template.jinja").exists()
    has_defaults = gives_rewards or (folder / "generation_config.json").exists()
    return bool(config) and has_template and has_defaults


def _small_files(available: Collection[str]) -> list[str]:
    if "tokenizer.json" in available:
        wanted = ["tokenizer.json"]
    else:
        wanted = [*_TOKENIZERS, "added_tokens.json"]
    wanted += [*_SETTINGS, *([] if _WEIGHTS in available else [_INDEX])]
    wanted += [file for file in available if file.startswith("additional_chat_templates/")]
    return [file for file in wanted if file in available]


def _download_adapter(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(hub_id, _ADAPTER[0])).parent
    hf_hub_download(hub_id, _ADAPTER[1], revision=folder.name)
    return folder


def base_of_adapter(folder: Path) -> str | None:
    """Returns the model that the folder's adapter was trained on.

    The result is None unless the folder has an adapter that names one, and no model of its own.
    """
    if os.path.exists(folder / "config.json") or not os.path.exists(folder / _ADAPTER[1]):  # noqa: PTH110
        return None
    base = read_json(folder / _ADAPTER[0]).get("base_model_name_or_path")
    return base if base and isinstance(base, str) else None


def _download(hub_id: str, gives_rewards: bool) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    available = set(list_repo_files(hub_id))
    if adapter := available & set(_ADAPTER):
        raise ModelError(
            f"{hub_id} has an adapter ({min(adapter)}). Open the model that it was trained on, "
            f'with adapter="{hub_id}".'
        )
    if "config.json" not in available or not available & {_WEIGHTS, _INDEX}:
        raise ModelNotFoundError(
            f"{hub_id} does not have config.json and safetensors weights. GGUF and PyTorch .bin "
            "files are not read: use the repository that it was converted from. For an EAGLE-3 "
            "head, download it and convert it with safetensors.torch.save_file."
        )
    config = Path(hf_hub_download(hub_id, "config.json"))
    # An unsupported model is refused here, before gigabytes of weights are downloaded.
    _core.check_config(os.fsencode(config), gives_rewards)
    folder = config.parent
    # A snapshot's folder is named after its commit. Asking for that commit keeps all the files at
    # the same version.
    for file in _small_files(available):
        hf_hub_download(hub_id, file, revision=folder.name)
    for file in [_WEIGHTS] if _WEIGHTS in available else _shards(folder):
        hf_hub_download(hub_id, file, revision=folder.name)
    return folder


def _explain(hub_id: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated. Accept its terms on its hub page, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{hub_id} is neither a folder nor a model on the hub. Check the spelling; if it is "
            "private, run `hf auth login`."
        )
    cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    return f"{hub_id} is not a folder, is not in the cache, and could not be downloaded: {cause}."


def _guess(name: str) -> str:
    """Returns a space and a sentence on what the user may have meant, or else an empty string."""
    from huggingface_hub import constants

    if "gguf" in name.lower():
        return " GGUF is not read."
    if os.path.isdir(name.partition("/")[0]):  # noqa: PTH112
        return ""  # The user meant a folder, so no advice about hub ids would help.
    if (within := _ID_WITHIN.fullmatch(name.strip())) and within["id"] != name:
        return f" Did you mean {within['id']}?"
    stored = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    cached = {path.name.removeprefix("models--").replace("--", "/") for path in stored} - {name}
    if close := difflib.get_close_matches(name[:200], cached, n=1, cutoff=0.75):
        return f" The cache has {close[0]}."
    return "" if "/" in name else ' A hub id starts with its owner, as in "Qwen/Qwen3-8B".'
