"""The ``kstack`` command. Each subcommand imports what it needs, so that ``--help`` is instant."""

from pathlib import Path
from typing import Any

import click

from kstack import __version__
from kstack.messages import KstackError, count

_cache_option = click.option(
    "--cache",
    "cache_folder",
    type=click.Path(path_type=Path),
    default=".kstack",
    show_default=True,
    help="The cache folder.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KstackError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="kstack")
def main() -> None:
    """Cached, parallel stacking for Kaggle-style competitions."""


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--metric", help="The competition's metric, such as auc, accuracy, rmsle or map@3.")
@click.option("--target", multiple=True, help="The target column, if the sample does not tell.")
@click.option("--id", "id_", help="The id column, if the sample does not tell.")
@click.option("--groups", help="A column whose values no fold may split.")
@click.option(
    "--mode", type=click.Choice(["stacking", "blending"]), default="stacking", show_default=True
)
@click.option(
    "--holdout", type=float, help="The share of rows that blending holds out.  [default: 0.1]"
)
@click.option("--folds", "cv", default=5, show_default=True, help="The number of folds.")
@click.option("--seed", default=42, show_default=True, help="Seeds the folds and the models.")
@click.option("--jobs", "n_jobs", default=-1, help="How many cores to use.  [default: all]")
@_cache_option
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="submission.csv",
    show_default=True,
    help="Where to write the submission.",
)
def run(
    folder: Path,
    target: tuple[str, ...],
    id_: str | None,
    mode: Any,
    holdout: float | None,
    cache_folder: Path,
    out: Path,
    **options: Any,
) -> None:
    """Fit the default recipe on a competition FOLDER and write a submission."""
    from kstack import Stack, presets
    from kstack.problem.files import check_writable

    check_writable(out)
    stack = Stack.from_folder(
        folder, target=list(target) or None, id=id_, cache=cache_folder, **options
    )
    stack.add_level(presets.base_level(stack)).add_level(presets.top_level(stack))
    board = stack.run(mode, holdout=holdout).leaderboard()
    formats = {"score": "{:.5f}".format, "std": "{:.5f}".format}
    click.echo(f"\n{board.to_string(formatters=formats, index_names=False)}\n")
    stack.write_submission(out)


@main.command()
@click.argument("submission", type=click.Path(path_type=Path))
@click.option(
    "--sample", required=True, type=click.Path(path_type=Path), help="The sample submission."
)
def check(submission: Path, sample: Path) -> None:
    """Check a SUBMISSION's header, ids and values against the sample."""
    from kstack.exchange.check import check_submission
    from kstack.exchange.sample import Sample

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
    from kstack.report.usage import describe, usage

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
    from kstack.report.usage import describe

    if everything == bool(members or outdated):
        raise click.UsageError("Say what to remove: member names, --outdated, or --all on its own.")
    with Cache(cache_folder, create=False) as opened:
        removed = opened.prune(members, outdated=outdated, dry_run=dry_run)
    click.echo(f"{'Would remove' if dry_run else 'Removed'} {describe(removed)}.")
