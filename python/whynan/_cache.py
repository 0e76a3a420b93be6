from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("WHYNAN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "whynan")
