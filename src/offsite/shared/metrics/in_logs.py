"""Metrics in a log, as trainers print them."""

import re
from collections import Counter
from typing import Iterator, List, Optional, Tuple

from .readings import Context, Reader, Reading

_CODES = re.compile(rb"\x1b\[[0-?]*[@-~]|\x08\x08*")
_LINE_END = re.compile(rb"[\r\n]|\Z")
_SIGN = rb"[\"']?[ \t]*(?:[:=|]|\xe2\x94\x82)[ \t]*"  # the last is the line between the cells of Lightning's tables
_SPACE = rb"[\"']?[ \t]+"
_VALUE = rb"(?:[\"']|[\w.]{1,20}\()?([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)\b)"

# These four are looked for in lower case. Each word comes before the check of what precedes it, which is quicker.
_TO_COUNT = rb"[\"']?(?:[ \t]*[:=#])?[ \t]*(?:[\"'\[] *)?"
_EPOCH = re.compile(rb"epoch(?<![\w-]epoch)" + _TO_COUNT + rb"(\d{1,18}(?:\.\d+)?)(?: */ *\d+)?")
_STEP = re.compile(
    rb"(?:step(?:(?<![\w/-]step)|(?<=global_step)|(?<=train/step))|iter(?<![\w/-]iter)(?:ation)?|num_updates)"
    + _TO_COUNT
    + rb"(\d{1,3}(?:,\d{3})+|\d+)(?!\d|\.0*[1-9]|[a-z])"
)
_COUNTER = re.compile(rb"(?:^|[\[|]|\xe2\x94\x81|batch:?) *(\d+) ?/ *(\d+|\?)(?![\d/])|(?:^| )(\d+)it \[")
_TQDM = re.compile(rb"\[[\d:]+[<,][^\]]*(?:/s|s/)")

_PHASE = rb"(?:(?i:train|val|valid|validation|test|eval) )?"
_PAIR = re.compile(
    rb"(?<![\w/.-])(" + _PHASE + rb"[A-Za-z][\w/.@-]{0,79})(?:(" + _SIGN + b")|" + _SPACE + b")" + _VALUE
)
_RESULT = re.compile(
    r"(?i)(?<![a-z])(loss|acc|accuracy|err|error|score|reward|return|ppl|perplexity|f1|auc|auroc|map|m?iou|dice|bleu"
    r"|rouge\w*|wer|cer|r?mse|mae|psnr|ssim|fid|nll|precision|recall|top-?\d)(?![a-z])"
)
_COUNTS = re.compile(r"(?i)(.*[ _/])?(epochs?|steps?|iter|iteration|batch|v_num|num_updates|rank|timestamp)")
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_LONGEST_LINE = 4000  # of a longer one, only so much is searched for steps and for names
_MOST_SHAPES = 2000


class LogReader(Reader):
    """Reads `loss=1`, `loss: 1`, `loss 1`, `'loss': '1'` and `loss=tensor(1.)`, but not `val_loss=1`."""

    def __init__(self, name: str, context: Context) -> None:
        super().__init__(name, context)
        label = re.escape(name.encode("utf-8", "replace"))
        # The name comes first, and what precedes it is checked after, so that the search skips ahead quickly.
        self._pattern = re.compile(label + rb"(?<![\w/.-]" + label + b")(?:" + _SIGN + b"|" + _SPACE + b")" + _VALUE)

    def is_whole(self, rest: bytes) -> bool:
        return rest.rstrip().endswith(b"]")  # tqdm ends a line only when it draws the next

    def read(self, piece: bytes) -> Iterator[Reading]:
        text = _CODES.sub(b"", piece)
        lower, done = text.lower(), 0
        match = self._pattern.search(text)
        while match:
            newline = max(done, text.rfind(b"\n", done, match.start()) + 1)
            start = max(newline, text.rfind(b"\r", newline, match.start()) + 1)
            line_end = _LINE_END.search(text, match.end())
            assert line_end
            if start > done:
                self._pass_over(lower[done:start])
            line, done = lower[start : min(line_end.start(), start + _LONGEST_LINE)], line_end.end()
            position = self._position(line, match.start() - start)
            while match and match.start() < done:
                value, match = float(match.group(1)), self._pattern.search(text, match.end())
                is_drawn_over = line_end.group() != b"\n" and not (match and match.start() < done)
                reading = self._reading(line, position, value, is_drawn_over)
                if reading:
                    yield reading
        self._pass_over(lower[done:])

    def _pass_over(self, lines: bytes) -> None:
        """Lines without the metric may say how far the training is, as Keras's `Epoch 2/5` does."""
        if lines.strip(b"\r"):
            epochs, steps = _EPOCH.findall(lines), _STEP.findall(lines)
            if epochs and float(epochs[-1]) != self.context.get("epoch"):
                self.context.update(epoch=float(epochs[-1]), step=None)
            if steps:
                self.context["step"] = _count(steps[-1])
            self.context["drawn_at"] = None

    def _position(self, line: bytes, metric_at: int) -> Tuple[Optional[float], Optional[float]]:
        context, epoch, step = self.context, _EPOCH.search(line), _STEP.search(line)
        if epoch:
            context.update(epoch=float(epoch.group(1)), step=None)
        if step:
            context["step"] = _count(step.group(1))
        elif b"/" in line:
            for counter in _COUNTER.finditer(line, 0, metric_at):
                if not epoch or not epoch.start() <= counter.start() < epoch.end():
                    context["step"] = _count(counter.group(1) or counter.group(3)) + self._skipped(counter.group(2))
                    break
        return context.get("epoch"), context.get("step")

    def _skipped(self, total: Optional[bytes]) -> float:
        """A resumed `tqdm(range(start, steps))` counts from 0 again, towards a total that is smaller by `start`."""
        if not total or total == b"?" or self.context.get("epoch") is not None:
            return 0
        own: float = self.context.setdefault("total", _count(total))
        first: float = self.context.setdefault("first_total", own)
        return max(0, first - own) if own == _count(total) else 0

    def _reading(
        self, line: bytes, position: Tuple[Optional[float], Optional[float]], value: float, is_drawn_over: bool
    ) -> Optional[Reading]:
        context = self.context
        # Keras draws a running mean, which counts only as it stands at the end of the epoch.
        at = [position[0]] if b"s/step" in line else list(position)
        drawn_at = context.get("drawn_at")
        # tqdm repeats a value until it is given another: Lightning's val_loss stays for the whole of the next epoch.
        if b"[" in line and _TQDM.search(line):
            if context.get("shown") == repr(value):
                context["drawn_at"] = drawn_at if is_drawn_over else None
                return None
            context["shown"] = repr(value)
        context["drawn_at"] = at if is_drawn_over else None
        return Reading(position[0], position[1], value, drawn_at == at)


def next_log(context: Context) -> Context:
    """What the reader of an attempt's log hands on to that of the next."""
    return {"first_total": context["first_total"]} if "first_total" in context else {}


def names_in_log(log: bytes) -> List[str]:
    """Those that look like metrics, and not like settings or prose."""
    lines = list(dict.fromkeys(_CODES.sub(b"", log).splitlines()))
    # Lines that differ only in their digits are searched once.
    shapes = [line[:_LONGEST_LINE].translate(_DIGITS) for line in lines]
    repeats, examples = Counter(shapes), dict(zip(shapes, lines))
    found = []
    for shape in list(examples)[:_MOST_SHAPES] + list(examples)[_MOST_SHAPES:][-_MOST_SHAPES:]:
        for label, sign, value in _PAIR.findall(examples[shape][:_LONGEST_LINE]):
            name, is_whole = label.decode(), value.lstrip(b"+-").isdigit()
            is_named_so = bool(_RESULT.search(name)) and not (is_whole and name.lower() in ("error", "precision"))
            if (sign or is_named_so) and bool(sign) + is_named_so + (repeats[shape] > 1) + (not is_whole) >= 2:
                found.append(name)
    return found


def likeliest_first(names: List[str]) -> List[str]:
    """Each once, without those that only count the steps."""
    metrics = [name for name in dict.fromkeys(names) if name and not _COUNTS.fullmatch(name)]
    return sorted(metrics, key=lambda name: not _RESULT.search(name))


def _count(digits: bytes) -> float:
    return float(digits.replace(b",", b"")[:18])
