"""The framing and the quoting, for any input."""

import contextlib
import io
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offsite.shared.commands.placeholders import fill_shell, fill_words
from offsite.shared.errors import OffsiteError
from offsite.shared.wire import FrameWriter, read_frame

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udc80")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
FRAMES = st.lists(st.tuples(st.dictionaries(st.text(), VALUES, max_size=3), st.binary()), max_size=4)
SHELL_TEXT = st.text(st.sampled_from("'\"\\$`(){};&|<>*?~#!\n\t é=-a"))


@given(FRAMES, st.data())
@settings(deadline=None)
def test_frames_arrive_whole_or_not_at_all(frames, data):
    sink = io.BytesIO()
    for message, blob in frames:
        FrameWriter(sink).write(message, blob)
    cut = data.draw(st.integers(0, len(sink.getvalue())) | st.just(len(sink.getvalue())))
    source, received = io.BytesIO(sink.getvalue()[:cut]), []
    with contextlib.suppress(EOFError):
        while True:
            received.append(read_frame(source))
    assert received == frames[: len(received)]
    assert (received == frames) == (cut == len(sink.getvalue()))


@given(st.binary())
@settings(deadline=None)
def test_noise_is_an_error_and_never_a_crash(noise):
    with pytest.raises((EOFError, OffsiteError)):
        read_frame(io.BytesIO(b"\0\0\0" + bytes([min(len(noise) + 1, 255)]) + bytes(4) + b"[" + noise))


@given(SHELL_TEXT)
@settings(deadline=None)
def test_a_value_stays_text_wherever_it_lands_in_a_shell_string(value):
    script = """# it's a comment
    printf '%s\\0' {{x}} "a {{x}}" 'b {{x}}' c{{x}} \\"{{x}} "it's {{x}}" \\
    "$(printf '%s.' {{x}})" {{many}} '{{other}}'"""
    printed = subprocess.run(
        ["bash", "-c", fill_shell(script, {"x": value}, {"many": [value, ""]})], capture_output=True
    )
    expected = [value, f"a {value}", f"b {value}", f"c{value}", f'"{value}', f"it's {value}", f"{value}.", value, ""]
    assert printed.stdout.decode().split("\0") == [*expected, "{{other}}", ""]


@given(SHELL_TEXT)
def test_a_value_is_never_filled_a_second_time(value):
    assert fill_words(["{{x}}", "-{{x}}", "{a}"], {"x": value + "{{y}}", "y": "no"}, {}) == [
        value + "{{y}}",
        "-" + value + "{{y}}",
        "{a}",
    ]
