"""Names for folders and jobs."""

import hashlib
import json
import re
from typing import Any


def slug(text: str) -> str:
    """Text made fit to name a folder."""
    return re.sub(r"[^\w.=-]+", "-", text, flags=re.ASCII)[:100].strip(".-")


def short_hash(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:10]
