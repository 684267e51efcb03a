"""The YAML file of `horovodrun --config-file`."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from pushmesh_compat.variables import say_once

_LEVELS = ("trace", "debug", "info", "warning", "error", "fatal")
_SECONDS = {
    "library_options.gloo_timeout_seconds": "--gloo-timeout-seconds",
    "stall_check.shutdown_time_seconds": "--stall-check-shutdown-time-seconds",
}


def read_flags(path: str) -> list[str]:
    """Returns the flags of horovodrun that say what the file does."""
    try:
        with Path(path).open("rb") as file:
            document = yaml.safe_load(file)
        flags = (_flag(key, value, path) for key, value in _settings(document))
        return list(filter(None, flags))
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _settings(document: object) -> Iterator[tuple[str, object]]:
    if not isinstance(document, dict | None):
        raise ValueError(f"expected sections such as 'timeline:', not {document!r:.80}")
    for section, content in (document or {}).items():
        if isinstance(content, dict):
            yield from ((f"{section}.{key}", value) for key, value in content.items())
        else:
            yield str(section), content


def _flag(key: str, value: object, path: str) -> str | None:
    word = str(value).strip().lower()
    if value is None:
        return None
    if key == "controller":
        flag, valid, expected = f"--{word}", word in ("gloo", "mpi"), "gloo or mpi"
    elif key == "logging.level":
        flag, valid, expected = f"--log-level={value}", word in _LEVELS, " or ".join(_LEVELS)
    elif key == "timeline.filename":
        flag, valid, expected = f"--timeline-filename={value}", type(value) in (str, int), "a path"
    elif key == "stall_check.enabled":
        flag = "--stall-check" if word in ("true", "1") else "--no-stall-check"
        valid, expected = word in ("true", "false", "1", "0"), "true or false"
    elif key in _SECONDS:
        word = word.removesuffix(".0")
        flag, valid, expected = f"{_SECONDS[key]}={word}", word.isdecimal(), "whole seconds"
    elif key in ("library_options", "logging", "stall_check", "timeline"):
        flag, valid, expected = "", False, "indented lines of KEY: VALUE"
    else:
        say_once(f"{key} in {path} has no counterpart here, and is ignored")
        return None
    if not valid:
        raise ValueError(f"{key} must be {expected}, not {value!r:.80}")
    return flag
