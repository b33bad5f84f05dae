"""Locating pretrained weights: in a directory, in the local cache, or on the Hugging Face Hub."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sightword.runtime.cache import is_writable_directory, iter_cache_directories
from sightword.runtime.environment import disable_telemetry
from sightword.runtime.errors import ModelError
from sightword.runtime.progress import logger

WEIGHTS_FILE = "model.safetensors"
# A longer HF_HUB_ETAG_TIMEOUT overflows the 32-bit millisecond timeout of the client's poll call.
MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


class MissingWeightsError(ModelError):
    """Pretrained weights are not available locally and could not be downloaded."""


@dataclass(frozen=True)
class PretrainedWeights:
    """One pinned weights file on the Hugging Face Hub.

    Attributes:
        repository: The repository ID, as "owner/name".
        revision: The commit hash.
        sha256: The hexadecimal checksum of the file.
        size_bytes: The size of the file.
    """

    repository: str
    revision: str
    sha256: str
    size_bytes: int

    @property
    def name(self) -> str:
        """The repository name without its owner."""
        return self.repository.partition("/")[2]

    @property
    def cache_prefix(self) -> str:
        """The name prefix of cached files that are built from these weights."""
        return f"{self.name}-{self.revision[:12]}"

    def matches_file(self, path: Path) -> bool:
        """Return whether `path` is a readable file with the expected size and checksum."""
        try:
            if path.stat().st_size != self.size_bytes:
                return False
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        except OSError:
            return False


def find_weights(weights: PretrainedWeights, directory: str = "") -> Path:
    """Locate a weights file and verify its checksum, downloading it if necessary.

    Args:
        weights: The file to look for.
        directory: A local directory or file to use in place of the Hub. Defaults to
            `SIGHTWORD_WEIGHTS`.

    Returns:
        The path of the verified file.

    Raises:
        MissingWeightsError: If no file matches_file, or the download fails.
    """
    directory = directory or os.environ.get("SIGHTWORD_WEIGHTS", "")
    if directory:
        return _find_in_directory(weights, Path(directory).expanduser())
    return _find_on_hub(weights)


def _find_in_directory(weights: PretrainedWeights, directory: Path) -> Path:
    # All publishers use the same file name, so files are identified by checksum.
    files = [directory, *directory.glob("*.safetensors"), *directory.glob("*/*.safetensors")]
    if path := next(filter(weights.matches_file, files), None):
        return path
    if (path := directory / WEIGHTS_FILE).is_file():
        cause = f"{path}: checksum does not match the weights of {weights.repository}"
    else:
        cause = f"{directory}: no weights file of {weights.repository} found"
    raise _make_missing_error(weights, cause)


def _find_on_hub(weights: PretrainedWeights) -> Path:
    from huggingface_hub import constants, try_to_load_from_cache

    def iter_caches() -> Iterator[Path]:
        yield Path(constants.HF_HUB_CACHE)
        yield from (directory / "hub" for directory in iter_cache_directories())

    for cache in iter_caches():
        with suppress(OSError):
            cached_path = try_to_load_from_cache(
                weights.repository, WEIGHTS_FILE, cache, revision=weights.revision
            )
            if isinstance(cached_path, str):
                if weights.matches_file(Path(cached_path)):
                    return Path(cached_path)
                # Deleted here because `force_download` would turn off the client's retries.
                Path(cached_path).resolve().unlink()
    if not (writable := next(filter(is_writable_directory, iter_caches()), None)):
        cause = f"no writable directory to download {weights.repository} to"
        raise _make_missing_error(weights, cause)
    if not is_writable_directory(Path(constants.HF_XET_CACHE)):
        os.environ["HF_XET_CACHE"] = str(writable / ".xet")
    return _download_weights(weights, writable)


def _download_weights(weights: PretrainedWeights, cache: Path) -> Path:
    """Download the weights. The client retries failed requests for about 25 seconds."""
    from huggingface_hub import constants, hf_hub_download

    disable_telemetry()
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    megabytes = round(weights.size_bytes / 1e6)
    logger.info("Downloading %s (%d MB). This happens once.", weights.repository, megabytes)
    # The client logs two warnings for each retry; the final error is reported in one line.
    retry_logger = logging.getLogger("huggingface_hub.utils._http")
    previous_level = retry_logger.level
    retry_logger.setLevel(logging.ERROR)
    try:
        # No token is sent: the weights are public, and a token would identify the user.
        path = hf_hub_download(
            weights.repository,
            WEIGHTS_FILE,
            revision=weights.revision,
            cache_dir=cache,
            token=False,
        )
    except Exception as error:  # the client raises the errors of several HTTP libraries
        reason = type(error.__cause__ or error).__name__
        cause = f"could not download {weights.repository} ({reason})"
        raise _make_missing_error(weights, cause) from error
    finally:
        retry_logger.setLevel(previous_level)
    if not weights.matches_file(Path(path)):
        cause = f"the download does not match the checksum of {weights.repository}"
        raise _make_missing_error(weights, cause)
    return Path(path)


def _make_missing_error(weights: PretrainedWeights, cause: str) -> MissingWeightsError:
    url = f"https://huggingface.co/{weights.repository}/resolve/{weights.revision}"
    return MissingWeightsError(
        f"{cause}; save {url}/{WEIGHTS_FILE} in a directory as {weights.name}.safetensors "
        "and set SIGHTWORD_WEIGHTS to that directory"
    )
