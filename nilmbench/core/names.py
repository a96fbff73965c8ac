"""Turn user text into file names and lookup keys."""

import re
from collections.abc import Sequence

from nilmbench.core.hashing import hash_json


def make_slug(text: str) -> str:
    """Return `text` as a valid file name of at most 100 characters. Different texts may share a slug."""
    return re.sub(r"[^\w-]+", "_", text).strip("_-")[:100] or "unnamed"


def make_file_name(text: str) -> str:
    """Return a slug of `text`, with a hash suffix if punctuation was lost, so that such texts do not collide."""
    hyphenated = text.replace(", ", "-")
    slug = make_slug(hyphenated)
    if slug == hyphenated.replace(" ", "_"):
        return slug
    return f"{slug}-{hash_json(text)[:6]}"


def normalize_name(text: str) -> str:
    """Return `text` case-folded and without whitespace, underscores, dots or hyphens."""
    return re.sub(r"[\s_.-]+", "", text.casefold())


def format_list(names: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` with commas, followed by the count of the remaining ones."""
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text
