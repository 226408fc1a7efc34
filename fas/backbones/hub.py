"""Finds the file of a backbone's pretrained weights. One that is cached is used without asking the network."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from fas.errors import FasError

CLIP_FILE = "open_clip_model.safetensors"  # both of CLIP's towers


def require_file(path: str) -> str:
    if not Path(path).is_file():
        raise FasError(f"the backbone weights {path} do not exist. Give their place with --weights")
    return path


def hub_file(name: str, config: dict[str, Any], filenames: list[str] | None = None) -> str:
    """`config` is timm's `pretrained_cfg`."""
    if not config.get("hf_hub_id"):
        return _url_file(name, config.get("url"))
    repository, _, revision = config["hf_hub_id"].partition("@")
    filenames = filenames or _filenames(config)
    for filename in filenames:
        cached = try_to_load_from_cache(repository, filename, revision=revision or None)
        if isinstance(cached, str):
            return cached
    try:
        return _download(repository, revision or None, filenames)
    except Exception as error:  # the hub passes on whatever its HTTP client raises
        raise FasError(
            f"could not get the pretrained weights of {name} from huggingface.co/{repository} ({first_line(error)}). "
            f"Download that repository's {filenames[0]} on another machine, and pass --weights FILE"
        ) from error


def _url_file(name: str, url: str | None) -> str:
    """For the few weights that are not on the hub. timm caches them in the same place."""
    if not url:
        raise FasError(f"timm knows no pretrained weights for {name}. Pass --weights FILE, or --no-pretrained")
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=False)
        except OSError as error:
            raise FasError(
                f"could not get the pretrained weights of {name} from {url} ({first_line(error)}). "
                "Download that file on another machine, and pass --weights FILE"
            ) from error
    return str(path)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _filenames(config: dict[str, Any]) -> list[str]:
    """Best first. They hold the same weights."""
    stated = config.get("hf_hub_filename")
    if stated == "open_clip_pytorch_model.bin":
        return [CLIP_FILE, stated]
    if stated:
        return [stated.removesuffix(".bin") + ".safetensors", stated] if stated.endswith(".bin") else [stated]
    usual = ["model.safetensors", "pytorch_model.bin"]
    return [CLIP_FILE, *usual] if config.get("tag") == "openai" else usual


def _download(repository: str, revision: str | None, filenames: list[str]) -> str:
    *preferred, last = filenames
    for filename in preferred:
        try:
            return hf_hub_download(repository, filename, revision=revision)
        except LocalEntryNotFoundError:  # the hub is out of reach
            raise
        except EntryNotFoundError:
            continue
    return hf_hub_download(repository, last, revision=revision)
