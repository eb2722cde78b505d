"""`help`: the manual, for those who have no browser or no checkout."""

import os
import re
import sys
from pathlib import Path

import click

from offsite.cli.common import command
from offsite.config.text import nearest
from offsite.shared.errors import UsageError

# The pages that pyproject.toml puts in the wheel. The contributors' pages are not among them.
SECTIONS = {
    "Start": "index.md tutorial.md glossary.md",
    "Where to run": "targets/*.md",
    "How to": "how-to/*.md",
    "Reference": "reference/*.md",
    "Explanation": "promises.md performance.md",
}
_PACKAGE = Path(__file__).resolve().parents[2]
MANUAL = _PACKAGE / "manual" if (_PACKAGE / "manual").is_dir() else _PACKAGE.parents[1] / "docs"


def _pages(section: str) -> list[Path]:
    return [page for pattern in SECTIONS[section].split() for page in sorted(MANUAL.glob(pattern))]


def topics() -> dict[Path, str]:
    """Each page's topic: its file's name, after its folder's if an earlier page has that name."""
    names: dict[Path, str] = {}
    for page in (page for section in SECTIONS for page in _pages(section)):
        names[page] = f"{page.parent.name}/{page.stem}" if page.stem in names.values() else page.stem
    return names


@command("help")
@click.argument(
    "words",
    nargs=-1,
    metavar="[TOPIC | COMMAND]",
    shell_complete=lambda _ctx, _parameter, start: [name for name in topics().values() if name.startswith(start)],
)
@click.pass_context
def show_help(ctx: click.Context, words: tuple[str, ...]) -> None:
    """Print a page of the manual, or a command's options. With neither, list the pages."""
    pages, topic = {name: page for page, name in topics().items()}, "-".join(words).lower()
    if not words:
        _list_topics(ctx.make_formatter())
    elif topic in pages:
        _print(_with_topics_for_links(pages[topic]))
    else:
        click.echo(_command_help(ctx.find_root(), words, list(pages)))


def _command_help(ctx: click.Context, words: tuple[str, ...], pages: list[str]) -> str:
    """The words are looked up and never parsed, so `offsite help run x` runs nothing."""
    named = ctx.command
    for word in words:
        if not isinstance(named, click.Group):
            break
        commands = named.list_commands(ctx)
        if word not in commands:
            known = commands if ctx.parent else [*pages, *commands]
            near = next((name for name in known if word.lower() in name), None) or nearest(word, known)
            meant = " ".join([*ctx.command_path.split()[1:], near or ""])
            hint = f"Did you mean `offsite help {meant}`?" if near else "`offsite help` lists the topics."
            raise UsageError(f"The manual has no topic {' '.join(words)[:80]!r}.", hint=hint)
        named = named.get_command(ctx, word) or named
        ctx = click.Context(named, ctx, word)
    return ctx.get_help()


def _list_topics(formatter: click.HelpFormatter) -> None:
    formatter.write_text("Read a page with `offsite help TOPIC`. `offsite --help` lists the commands.")
    names = topics()
    for section in SECTIONS:
        with formatter.section(section):
            titles = {page: page.read_text("utf-8").partition("\n")[0].lstrip("# ") for page in _pages(section)}
            formatter.write_dl([(names[page].ljust(17), title) for page, title in titles.items()])
    click.echo(formatter.getvalue(), nl=False)


def _with_topics_for_links(page: Path) -> str:
    names = topics()

    def reworded(link: re.Match[str]) -> str:
        if not link["path"]:
            return link["text"]
        topic = names.get(Path(os.path.normpath(page.parent / link["path"])))
        return f"{link['text']} (`offsite help {topic}`)" if topic else f"{link['text']} (in offsite's repository)"

    text = re.sub(r"(?m)^(!\[.*\)|<!--.*-->)\n+", "", page.read_text("utf-8"))
    return re.sub(r"\[(?P<text>[^][]+)\]\((?P<path>[\w./-]+\.md)?(#[\w-]+)?\)", reworded, text)


def _print(text: str) -> None:
    if not sys.stdout.isatty():
        click.echo(text, nl=False)
        return
    from rich.console import Console, ConsoleOptions, RenderResult
    from rich.markdown import Markdown, TableElement
    from rich.table import Table

    class UncutTable(TableElement):
        """rich would cut off a word that is wider than its column."""

        def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
            for table in super().__rich_console__(console, options):
                for column in table.columns if isinstance(table, Table) else ():
                    column.overflow = "fold"
                yield table

    class Page(Markdown):
        elements = Markdown.elements | {"table_open": UncutTable}

    console = Console()
    with console.capture() as rendered:
        console.print(Page(text, code_theme="ansi_dark", hyperlinks=False), width=min(console.width, 120))
    if sys.stdin.isatty():
        click.echo_via_pager(rendered.get())
    else:  # nobody could leave a pager
        click.echo(rendered.get(), nl=False)
