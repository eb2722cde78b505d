"""Whether a file was written to its end, for the formats that show it."""

import json
import os
import struct
from typing import IO, Optional

LARGEST_JSON = 2**24


def is_truncated(location: str) -> Optional[bool]:
    """None if its format does not tell. Nothing in the file is run or unpickled."""
    try:
        with open(location, "rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(9)
            if head.startswith(b"PK\x03\x04"):  # torch.save, Lightning, Keras and NumPy's .npz
                import zipfile

                return not zipfile.is_zipfile(file)
            if location.endswith(".safetensors") and head[8:] == b"{":
                return _safetensors_length(file, struct.unpack("<Q", head[:8])[0], size) > size
            if location.endswith(".json") and head[:1] in (b"{", b"[") and size <= LARGEST_JSON:
                return _json_stops_early((head + file.read()).decode("utf-8", "replace").rstrip())
    except (OSError, ValueError, KeyError, TypeError, IndexError, RecursionError):
        pass
    return None


def _safetensors_length(file: IO[bytes], header_length: int, size: int) -> int:
    if 8 + header_length > size:
        return 8 + header_length
    file.seek(8)
    tensors = json.loads(file.read(min(header_length, LARGEST_JSON)).decode())
    ends = [int(tensor["data_offsets"][1]) for name, tensor in tensors.items() if name != "__metadata__"]
    return 8 + header_length + max(ends, default=0)


def _json_stops_early(text: str) -> Optional[bool]:
    """Trainers also give this suffix to JSON lines and to Python's repr."""
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return error.pos == len(text) or not text.endswith(("}", "]")) or None
    return False
