"""Metrics in a log, as trainers print them."""

import re
from collections import Counter
from typing import Iterable, Iterator, List, Match, Optional, Tuple

from .readings import Context, Reader, Reading

Place = Tuple[Optional[float], Optional[float], bool]  # the epoch, the step, and whether the line itself has either

_CODES = re.compile(rb"\x1b\[[0-?]*[@-~]|\x08\x08*")
_LINE_END = re.compile(rb"[\r\n]|\Z")
_SIGN = rb"[\"']?[ \t]*(?:[:=|]|\xe2\x94\x82)[ \t]*"  # the last is the line between the cells of Lightning's tables
_SPACE = rb"[\"']?[ \t]+"
_NUMBER = rb"(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d+\.(?![a-z])\d*|\d+(?!,\d)|\.\d+)(?:[eE][-+]?\d+|[kKMGB]\b)?"
_GOES_ON = rb"\d|\.[\da-z]|:\d\d|[eE][-+]?\d|[a-z]*_"  # as a version, a file's name, a time or a word does
_VALUE = rb"(?:[\"']|[\w.]{1,20}\(\[*)?([-+]?(?:" + _NUMBER + b"(?!" + _GOES_ON + rb")|(?i:nan|inf(?:inity)?)\b))"
_NODE = r"\[node [1-9]\d{0,8}\] "  # which offsite puts before the lines of a run's other nodes
_NODE_LINE = re.compile(b"(" + _NODE.encode() + rb")([^\r\n]*(?:\r\n?|\n)?)")
_POWERS = {b"k": b"e3", b"K": b"e3", b"M": b"e6", b"G": b"e9", b"B": b"e9"}
_QUOTED_CODE = re.compile(rb'File "[^"\n]*", line \d+, in [^\n]*\n(?:\[\w+\]: )?    (?! *File ")[^\r\n]*')
_QUOTED_COMMAND = re.compile(rb"--- \$ [^\r\n]*")  # among the stacks of a job that has stalled

# These five are looked for in lower case. Each word comes before the check of what precedes it, which is quicker.
_TO_COUNT = rb"[\"']?(?:[ \t]*[:=#])?[ \t]*(?:[\"'\[] *)?"
_EPOCH = re.compile(rb"epoch(?<![\w-]epoch)" + _TO_COUNT + rb"(\d{1,18}(?:\.\d+)?)(?: */ *\d+)?")
_STEP = re.compile(
    rb"(?:step(?:(?<![\w/-]step)|(?<=global_step)|(?<=train/step))|iter(?<![\w/-]iter)(?:ation)?|num_updates)"
    + _TO_COUNT
    + rb"(\d{1,3}(?:,\d{3})+|\d+)(?!\d|\.0*[1-9]|[a-z])"
)
_COUNTER = re.compile(rb"(?:^|[\[|]|\xe2\x94\x81|batch:?) *(\d+) ?/ *(\d+|\?)(?![\d/])|(?:^| )(\d+)it \[")
_TQDM = re.compile(rb"\[[\d:]+[<,][^\]]*(?:/s|s/)[^\]]*(?:\][,\]][^\]]*)*")
_VALIDATED = re.compile(rb"validation dataloader \d+: 100%")  # as Lightning draws it

# Such a word makes another metric of the name after it. They are in the order in which one stands in for that name.
_KINDS = tuple(b"val valid validation eval dev test train training avg average mean total best min max".split())
_KIND = rb"(?:(?i:" + b"|".join(_KINDS) + b") {1,8})"
_KINDS_BEFORE = re.compile(rb"(?<![\w/.-])" + _KIND + rb"{1,2}\Z")
_PAIR = re.compile(
    rb"(?<![\w/.-])(" + _KIND + rb"{0,2}[A-Za-z][\w/.@-]{0,79})(?:(" + _SIGN + b")|" + _SPACE + b")" + _VALUE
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
    """Reads `loss=1`, `loss: 1`, `loss 1`, `'loss': '1'` and `loss=tensor(1.)`, but not `val_loss=1`.

    It passes over `val loss 1` and `[node 1] loss=1` too, and notes those names for `longer_names`.
    """

    def __init__(self, name: str, context: Context) -> None:
        super().__init__(name, context)
        self._node, self._on_node = _split_node(name)
        first, *others = map(re.escape, self._on_node.encode("utf-8", "replace").split() or [b""])
        # The name comes first, and what precedes it is checked after, so that the search skips ahead quickly.
        label = b" +".join([first + rb"(?<![\w/.-]" + first + b")", *others])
        self._pattern = re.compile(label + b"(?:" + _SIGN + b"|" + _SPACE + b")" + _VALUE)

    def is_whole(self, rest: bytes) -> bool:
        return rest.rstrip().endswith(b"]")  # tqdm ends a line only when it draws the next

    def read(self, piece: bytes) -> Iterator[Reading]:
        text = self._own_lines(_printed(piece))
        lower, done = text.lower(), 0
        matches = self._matches(text, lower)
        match = next(matches, None)
        while match:
            newline = max(done, text.rfind(b"\n", done, match.start()) + 1)
            start = max(newline, text.rfind(b"\r", newline, match.start()) + 1)
            line_end = _LINE_END.search(text, match.end())
            assert line_end
            if start > done:
                self._pass_over(lower[done:start])
            line, done = lower[start : min(line_end.start(), start + _LONGEST_LINE)], line_end.end()
            bar = _TQDM.search(line) if b"[" in line else None
            place = self._place(line, max(match.start() - start, bar.start() if bar else 0))
            while match and match.start() < done:
                is_in_bar = bool(bar and match.start() - start < bar.end())  # or else it was printed after the bar
                value, match = _value(match.group(1)), next(matches, None)
                is_drawn_over = line_end.group() != b"\n" and not (match and match.start() < done)
                reading = self._reading(line, place, value, is_in_bar, is_drawn_over)
                if reading:
                    yield reading
        self._pass_over(lower[done:])

    def _own_lines(self, text: bytes) -> bytes:
        """Those of other nodes come late, and repeat the first node's steps."""
        lines = _NODE_LINE.findall(text)
        if self._node:
            return b"".join(line for node, line in lines if node.decode() == self._node)
        for node in {node for node, line in lines if self._pattern.search(line)}:
            self._leave_out(node.decode() + self.name)
        return _NODE_LINE.sub(b"", text) if lines else text

    def _leave_out(self, name: str) -> None:
        self.context.setdefault("longer_names", {})[name] = None

    def _matches(self, text: bytes, lower: bytes) -> Iterator[Match[bytes]]:
        for match in self._pattern.finditer(text):
            near, start = max(0, match.start() - 40), match.start()
            kinds = lower[near:start].rstrip(b" ").endswith(_KINDS) and _KINDS_BEFORE.search(text, near, start)
            if kinds:
                self._leave_out(f"{self._node}{_single_spaced(kinds.group())} {self._on_node}")
            else:
                yield match

    def _pass_over(self, lines: bytes) -> None:
        """Lines without the metric may say how far the training is, as Keras's `Epoch 2/5` does."""
        if lines.strip(b"\r"):
            epochs, steps = _EPOCH.findall(lines), _STEP.findall(lines)
            if epochs and float(epochs[-1]) != self.context.get("epoch"):
                self.context.update(epoch=float(epochs[-1]), step=None)
            if steps:
                self.context["step"] = _count(steps[-1])
            self.context["drawn_at"] = None
            if "val" in self.name.lower() and _VALIDATED.search(lines):
                self.context["is_validated"] = True

    def _place(self, line: bytes, counter_before: int) -> Place:
        context, epoch, step = self.context, _EPOCH.search(line), _STEP.search(line)
        is_placed = bool(epoch or step)
        if epoch:
            context.update(epoch=float(epoch.group(1)), step=None)
        if step:
            context["step"] = _count(step.group(1))
        elif b"/" in line:
            for counter in _COUNTER.finditer(line, 0, counter_before + 1):
                if not epoch or not epoch.start() <= counter.start() < epoch.end():
                    context["step"] = _count(counter.group(1) or counter.group(3)) + self._skipped(counter.group(2))
                    is_placed = True
                    break
        return context.get("epoch"), context.get("step"), is_placed

    def _skipped(self, total: Optional[bytes]) -> float:
        """A resumed `tqdm(range(start, steps))` counts from 0 again, towards a total that is smaller by `start`."""
        if not total or total == b"?" or self.context.get("epoch") is not None:
            return 0
        own: float = self.context.setdefault("total", _count(total))
        first: float = self.context.setdefault("first_total", own)
        return max(0, first - own) if own == _count(total) else 0

    def _reading(
        self, line: bytes, place: Place, value: float, is_in_bar: bool, is_drawn_over: bool
    ) -> Optional[Reading]:
        context, (epoch, step, is_placed) = self.context, place
        # Keras draws a running mean, which counts only as it stands at the end of the epoch.
        at = [epoch] if b"s/step" in line else [epoch, step]
        drawn_at = context.get("drawn_at")
        is_redraw = at == drawn_at or (is_in_bar and at == context.get("validated_at"))
        # tqdm repeats a value until it is given another: Lightning's val_loss stays for the whole of the next epoch.
        if is_in_bar:
            if context.pop("is_validated", False):  # which has measured it anew, even if it is the same
                context["validated_at"] = at
            elif context.get("shown") == repr(value):
                context["drawn_at"] = drawn_at if is_drawn_over else None
                return None
            context["shown"] = repr(value)
        context["drawn_at"] = at if is_drawn_over else None
        return Reading(epoch, step, value, is_redraw, is_placed)


def may_be_redrawn(context: Context) -> bool:
    """Whether a progress bar may yet draw over the last reading."""
    drawn_at = context.get("drawn_at")
    return drawn_at is not None and drawn_at == [context.get("epoch"), context.get("step")][: len(drawn_at)]


def next_log(context: Context) -> Context:
    """What the reader of an attempt's log hands on to that of the next."""
    return {"first_total": context["first_total"]} if "first_total" in context else {}


def longer_names(contexts: Iterable[Context]) -> List[str]:
    """Those that the readers have passed over. The first stands in for a name that never comes by itself."""

    def order(name: str) -> Tuple[int, str, int, str]:
        node, rest = _split_node(name)
        word = rest.partition(" ")[0].lower().encode("utf-8", "replace")
        return len(node), node, _KINDS.index(word) if word in _KINDS else 0, rest

    return sorted({name for context in contexts for name in context.get("longer_names", ())}, key=order)


def names_in_log(log: bytes) -> List[str]:
    """Those that look like metrics, and not like settings or prose."""
    lines = list(dict.fromkeys(_printed(log).splitlines()))
    # Lines that differ only in their digits are searched once.
    shapes = [line[:_LONGEST_LINE].translate(_DIGITS) for line in lines]
    repeats, examples = Counter(shapes), dict(zip(shapes, lines))
    found = []
    for shape in list(examples)[:_MOST_SHAPES] + list(examples)[_MOST_SHAPES:][-_MOST_SHAPES:]:
        for label, sign, value in _PAIR.findall(examples[shape][:_LONGEST_LINE]):
            name, is_whole = _single_spaced(label), value.lstrip(b"+-").isdigit()
            is_named_so = bool(_RESULT.search(name)) and not (is_whole and name.lower() in ("error", "precision"))
            if (sign or is_named_so) and bool(sign) + is_named_so + (repeats[shape] > 1) + (not is_whole) >= 2:
                found.append(name)
    return found


def likeliest_first(names: List[str]) -> List[str]:
    """Each once, without those that only count the steps."""
    metrics = [name for name in dict.fromkeys(names) if name and not _COUNTS.fullmatch(name)]
    return sorted(metrics, key=lambda name: not _RESULT.search(name))


def _printed(log: bytes) -> bytes:
    """Without escape codes, and without quoted code or commands, such as `loss = 1 - dice` in a traceback."""
    return _QUOTED_COMMAND.sub(b"", _QUOTED_CODE.sub(b"", _CODES.sub(b"", log)))


def _split_node(name: str) -> Tuple[str, str]:
    node = re.match(_NODE, name)
    return (node.group(), name[node.end() :]) if node else ("", name)


def _single_spaced(words: bytes) -> str:
    return " ".join(words.decode().split())


def _value(number: bytes) -> float:
    power = _POWERS.get(number[-1:])
    return float((number[:-1] + power if power else number).replace(b",", b""))


def _count(digits: bytes) -> float:
    return float(digits.replace(b",", b"")[:18])
