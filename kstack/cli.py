"""The ``kstack`` command. Each subcommand imports what it needs, so that ``--help`` is instant."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kstack.exceptions import KstackError
from kstack.messages import count, notice
from kstack.version import __version__

if TYPE_CHECKING:
    from kstack import Stack
    from kstack.engine.levels import Mode
    from kstack.members.imported import Missing

_PATH = click.Path(path_type=Path)
_metric_option = click.option(
    "--metric", help="The competition's metric, such as auc, accuracy, rmsle or map@3."
)
_id_option = click.option("--id", help="The id column, if the sample does not tell.")
_pos_label_option = click.option(
    "--pos-label", metavar="LABEL", help="The class whose probability is submitted, of two."
)
_groups_option = click.option("--groups", help="A column whose values no fold may split.")
_meta_option = click.option(
    "--meta", metavar="COLUMN", multiple=True, help="A column for the metric, and not a feature."
)
_out_option = click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="submission.csv",
    show_default=True,
    help="Where to write the submission.",
)
_cache_option = click.option(
    "--cache",
    "cache_folder",
    type=_PATH,
    default=".kstack",
    show_default=True,
    help="The cache folder.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KstackError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="kstack")
def main() -> None:
    """Cached, parallel stacking for Kaggle-style competitions."""


@main.command()
@click.argument("folder", type=_PATH)
@_metric_option
@click.option("--target", multiple=True, help="The target column, if the sample does not tell.")
@_id_option
@_pos_label_option
@_groups_option
@click.option(
    "--time", "time_column", metavar="COLUMN", help="A column by which folds run forward."
)
@_meta_option
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of 1,234.")
@click.option(
    "--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="The order in 01/02/24."
)
@click.option(
    "--keep-raw", metavar="COLUMN", multiple=True, help="A text column to take as it is written."
)
@click.option(
    "--mode", type=click.Choice(["stacking", "blending"]), default="stacking", show_default=True
)
@click.option(
    "--holdout", type=float, help="The share of rows that blending holds out.  [default: 0.1]"
)
@click.option(
    "--folds",
    help="A number of folds, a fold column, or a prediction file whose folds to adopt.  "
    "[default: five that imitate the test table]",
)
@click.option("--seed", default=42, show_default=True, help="Seeds the folds and the models.")
@click.option(
    "--team", type=_PATH, help="A shared folder to import predictions from and export to."
)
@click.option("--author", help="Your name on exported files.  [default: your login name]")
@click.option("--jobs", "n_jobs", default=-1, help="How many cores to use.  [default: all]")
@click.option(
    "--cache",
    multiple=True,
    type=_PATH,
    default=[".kstack"],
    help="The cache folder. Given again, others to read.  [default: .kstack]",
)
@click.option(
    "--time-limit",
    type=click.FloatRange(0, min_open=True),
    help="Seconds for the whole command. Run it again to carry on.",
)
@click.option("--report", type=_PATH, help="Also write a page of scores and pictures, as HTML.")
@click.option("--dask", metavar="ADDRESS", help="Fit on the cluster of this Dask scheduler.")
@_out_option
def run(
    folder: Path,
    target: tuple[str, ...],
    mode: "Mode",
    holdout: float | None,
    folds: str | None,
    time_column: str | None,
    team: Path | None,
    out: Path,
    time_limit: float | None,
    report: Path | None,
    dask: str | None,
    **options: Any,
) -> None:
    """Fit the default recipe on a competition FOLDER and write a submission."""
    began = time.monotonic()
    from kstack import Stack
    from kstack.data.writers import check_writable
    from kstack.engine.backends import connected_to_dask
    from kstack.presets import unattended

    if report:
        from kstack.report.page import check_report_path

        check_report_path(report)
    for path in filter(None, (out, report, team and team / "file")):
        check_writable(path)
    options |= {"cv": int(folds) if folds and folds.isdecimal() else folds, "time": time_column}
    with connected_to_dask(dask) if dask else nullcontext():
        stack = Stack.from_folder(folder, target=list(target) or None, **options)
        limit = None if time_limit is None else unattended.Limit(time_limit, began, bool(report))
        finished = unattended.run_recipe(stack, mode, holdout, team, limit)
    _submit(stack, out)
    if team and finished:
        stack.export(team)
    if report:
        stack.report(report)


@main.command()
@click.argument("files", nargs=-1, required=True, type=_PATH)
@click.option(
    "--train", required=True, type=_PATH, help="A table with the training ids and the target."
)
@click.option("--target", required=True, multiple=True, help="The target column.")
@_id_option
@_metric_option
@_pos_label_option
@_groups_option
@_meta_option
@click.option("--sample", type=_PATH, help="The sample submission.")
@click.option(
    "--missing",
    type=click.Choice(["error", "drop", "fill"]),
    default="error",
    show_default=True,
    help="What to do about rows that a file does not predict.",
)
@click.option(
    "--check/--no-check",
    default=True,
    help="Whether to keep out files that look misaligned or in-sample.",
)
@_out_option
def blend(
    files: tuple[Path, ...],
    train: Path,
    target: tuple[str, ...],
    id: str | None,
    sample: Path | None,
    missing: "Missing",
    check: bool,
    out: Path,
    **options: Any,
) -> None:
    """Blend prediction FILES, or folders of them, into a submission."""
    from kstack import Stack
    from kstack.data.writers import check_writable
    from kstack.io.competition import read_labels
    from kstack.presets import unattended

    check_writable(out)
    stack = Stack.from_competition(read_labels(files, train, target, id, sample, options))
    imported = list(stack.add_predictions(files, missing=missing, check=check))
    if not imported:
        raise KstackError("There are no predictions to blend.")
    if len(stack.folds) == 1:
        notice("Some files are from a blending run, so the blend is fitted on their holdout alone.")
    unattended.run_under_top(stack, imported, check=check)
    _submit(stack, out)


def _submit(stack: "Stack", out: Path) -> None:
    from kstack.presets import choose

    board = stack.leaderboard()
    width = board["note"].str.len().max()
    formats = {"score": "{:.5f}".format, "std": "{:.5f}".format, "note": f"{{:{width}}}".format}
    click.echo(f"\n{board.to_string(formatters=formats, index_names=False)}\n")
    if (chosen := choose(stack)) != stack.final.name:
        click.echo(f"{chosen!r} is simpler than {stack.final.name!r}, and within noise of it.")
    stack.write_submission(out, model=chosen)


@main.command()
@click.argument("files", nargs=-1, required=True, type=_PATH)
def inspect(files: tuple[Path, ...]) -> None:
    """Show who made prediction FILES, with what, and which of them share folds."""
    from kstack.io.sources import inspect_files

    table, found = inspect_files(files)
    click.echo(table.to_string(index=False) if len(table) else "There are no prediction files.")
    for text in found.notices:
        notice(text)
    if found.errors:
        raise KstackError("\n".join(found.errors))


@main.command()
@click.argument("submission", type=_PATH)
@click.option("--sample", required=True, type=_PATH, help="The sample submission.")
def check(submission: Path, sample: Path) -> None:
    """Check a SUBMISSION's header, ids and values against the sample."""
    from kstack.io.submission import Sample, check_submission

    file = Sample.of(submission)
    check_submission(file, Sample.of(sample))
    click.echo(f"{submission} fits {sample}: {count(len(file.table), 'row')}.")


@main.group()
def cache() -> None:
    """Look into the cache, or free its space."""


@cache.command(name="list")
@_cache_option
def list_(cache_folder: Path) -> None:
    """Show the size of each member's fits, and how much of it is outdated."""
    from kstack.engine.cache import Cache
    from kstack.report.cache_usage import describe, usage

    with Cache(cache_folder, create=False) as opened:
        entries = opened.entries()
    if entries:
        click.echo(usage(entries).to_string(index=False))
    click.echo(f"{cache_folder} holds {describe(entries)}.")


@cache.command()
@click.argument("members", nargs=-1)
@click.option("--outdated", is_flag=True, help="Only fits that no member's last run used.")
@click.option("--all", "everything", is_flag=True, help="Every fit of every member.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
@_cache_option
def prune(
    members: tuple[str, ...], outdated: bool, everything: bool, dry_run: bool, cache_folder: Path
) -> None:
    """Remove the fits of some MEMBERS, the outdated ones, or all."""
    from kstack.engine.cache import Cache
    from kstack.report.cache_usage import describe

    if everything == bool(members or outdated):
        raise click.UsageError("Say what to remove: member names, --outdated, or --all on its own.")
    with Cache(cache_folder, create=False) as opened:
        removed = opened.prune(members, outdated=outdated, dry_run=dry_run)
    click.echo(f"{'Would remove' if dry_run else 'Removed'} {describe(removed)}.")
