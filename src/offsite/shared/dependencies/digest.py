"""Names what is built, or fetched, by what it is made from."""

import json

from offsite.shared.tree.entries import hash_text


def digest(*inputs: object) -> str:
    return hash_text(json.dumps(inputs, sort_keys=True), 12)
