"""Text as editors and shells save it."""

import json


def decode_text(data: bytes, errors: str = "replace") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark: PowerShell's `>` writes UTF-16. CRLF becomes LF."""
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n")
