"""The subcommands and their flags. Each imports its work when it runs, so that --help is instant."""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable, Container
from contextlib import redirect_stdout
from typing import Any, NoReturn, get_args

import click

from stream.cli.topics import Flag, TopicalCommand
from stream.errors import SettingsError, StreamError, printable, speak_of_flags
from stream.options import SourceOptions
from stream.running.tuning import tune_process
from stream.settings import Settings, Topic, choices, flag

Command = Callable[..., None]

# A message may ask for one of these on a command line that has it already.
_REPEATABLE = ("exclude", "ignore_fields")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="streampack")
def streampack() -> None:
    """Pack compressed JSONL into fixed-size rows of tokens, while the input is still arriving.

    \b
    Examples:
      streampack pack data.jsonl.zst --tokenizer openai-community/gpt2 --pack-size 2048 -o bins.jsonl
      streampack inspect bins.jsonl --tokenizer openai-community/gpt2
    """


def _flag(topic: Topic, *names: str, **traits: Any) -> Callable[[Command], Command]:
    return click.option(*names, cls=Flag, topic=topic, **traits)


def _settings_flags(shown: Container[str] | None = None) -> Callable[[Command], Command]:
    """A flag for each option. Those that are not `shown` are taken too, so that one command line serves two verbs."""

    def add(command: Command) -> Command:
        for declared in reversed(dataclasses.fields(Settings)):
            if not declared.metadata["help"]:
                continue
            traits = {name: declared.metadata[name] for name in ("help", "metavar")}
            kinds = (declared.type, *get_args(declared.type))
            if bool in kinds:
                traits["is_flag"] = True
            elif choices(declared.type):
                traits["type"] = click.Choice(choices(declared.type))
            else:
                traits["type"] = next((kind for kind in (str, int, float) if kind in kinds), str)
            traits |= {"default": declared.default, "show_default": bool(declared.default)}
            if declared.name in _REPEATABLE:
                traits |= {"multiple": True, "callback": lambda _, __, given: ",".join(given) if given else None}
            traits["hidden"] = declared.name not in (shown or [declared.name])
            opposite = "/" + flag(f"no_{declared.name}") if declared.metadata["negatable"] else ""
            command = _flag(declared.metadata["topic"], flag(declared.name) + opposite, **traits)(command)
        return _flag(Topic.AMOUNT, "--recipe", metavar="FILE", help="Sources to mix, with any options, as YAML.")(
            command
        )

    return add


def _source_and_settings(flags: dict[str, Any]) -> tuple[Any, Settings]:
    """Takes the inputs and the options out of `flags`. A recipe fills in those of the rest that were not given."""
    context, inputs, path = click.get_current_context(), list(flags.pop("inputs")), flags.pop("recipe")
    given = {name for name in flags if context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE}
    options = {each.name: flags.pop(each.name, None) for each in dataclasses.fields(Settings)}
    if path is None:
        if not inputs and os.isatty(0):
            raise SettingsError("no INPUT was given, and stdin is a terminal. See --help.")
        options["workers"] = options["workers"] or "auto"
        return inputs or ["-"], Settings(**options)
    if inputs:
        raise SettingsError("a --recipe names its own inputs, so it takes no INPUT")
    from stream.recipe_files import read_recipe
    from stream.storage.paths import refuse_overwriting

    recipe, command = read_recipe(path)
    if given & {"output", "out_dir"}:
        given |= {"output", "out_dir"}
    flags |= {name: getattr(command, name) for name in flags.keys() - given if hasattr(command, name)}
    settings = recipe.settings({name: options[name] for name in given & options.keys()})
    written = [settings.rejects, *map(flags.get, ("output", "stats", "report"))]
    refuse_overwriting([path], [each for each in written if each])
    return recipe, settings if settings.workers is not None else dataclasses.replace(settings, workers="auto")


@streampack.command(cls=TopicalCommand)
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@_settings_flags()
@_flag(Topic.MAIN, "-o", "--output", metavar="FILE", help="One file, which appears only when whole. By default stdout.")
@_flag(Topic.MAIN, "--out-dir", metavar="DIR", help="Numbered parts and a manifest. Rerun the command to resume.")
@_flag(Topic.RUNNING, "--ray", metavar="[ADDRESS]", is_flag=False, flag_value="local", help="Run all shards on Ray.")
@_flag(
    Topic.RUNNING,
    "--ray-shards",
    metavar="N",
    type=click.IntRange(1),
    help="The shards of --ray. By default those of a large job, or else one for each CPU.",
)
@_flag(Topic.OUTPUT, "--stats", metavar="FILE", help="Write the summary as JSON.")
@_flag(Topic.OUTPUT, "-q", "--quiet", is_flag=True, help="Show no progress or summary.")
def pack(**flags: Any) -> None:
    """Tokenize records and pack them into bins.

    INPUT is files, globs, folders or URLs: JSONL, JSON, CSV, TSV or text, compressed or not; Parquet or Arrow; or an
    earlier output. By default it is stdin.

    \b
    Examples:
      zstd -dc live.jsonl.zst | streampack pack --tokenizer openai-community/gpt2 --pack-size 2048 > bins.jsonl
      streampack pack 'crawl/*.jsonl.zst' --tokenizer ./model --pack-size 8192 --out-dir packed/
      streampack pack corpus.jsonl.gz --tokenizer ./model -o corpus.bin
      streampack pack chats.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --pack-size 2048 -o sft.parquet
      streampack pack --recipe mix.yaml --max-tokens 2B --validation 0.005 --out-dir packed/
    """
    from stream.tokenizer.loading import begin_loading

    # Bins go to the descriptor itself, and what the user's function prints must not land among them.
    with redirect_stdout(sys.stderr):
        source, settings = _source_and_settings(flags)
        is_one_file = isinstance(source, list) and len(source) == 1 and (source == ["-"] or os.path.isfile(source[0]))
        may_divide = flags["out_dir"] and not (is_one_file or settings.shard)
        # Otherwise it is loaded once this process is known to need it.
        is_elsewhere = flags["ray"] or may_divide or settings.workers not in (0, "auto")
        loading = None if is_elsewhere else begin_loading(settings)

        from stream.cli.packing import run_pack

        run_pack(source, settings, loading, **flags)


@streampack.command(cls=TopicalCommand)
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@_settings_flags({*SourceOptions.__annotations__, "tokenizer", "pack_size", "template_date", "workers"} - {"overlong"})
@_flag(
    Topic.MAIN, "--sample", type=click.IntRange(0), default=0, help="Records to draw from each source. By default all."
)
@_flag(Topic.OUTPUT, "--stats", "report", metavar="FILE", help="Write the report as JSON.")
def lengths(**flags: Any) -> None:
    """Show how long the records are, and what each pack size would cut or drop. Nothing is packed.

    \b
    Examples:
      streampack lengths chats.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
      streampack lengths --recipe mix.yaml --sample 100000
    """
    from stream.cli.lengths import run_lengths

    flags["output"] = None  # That of a recipe may tell the format, and so what a bin holds.
    source, settings = _source_and_settings(flags)
    run_lengths(source, settings, **flags)


@streampack.command()
@click.argument("output")
@click.option("--tokenizer", metavar="NAME", help="To decode with. By default the one in a folder's manifest.")
@click.option("-n", "--bins", type=click.IntRange(0), default=2, show_default=True, help="How many bins to show.")
@click.option("--bin", "chosen", metavar="N", type=click.IntRange(0), multiple=True, help="Show only this bin, from 0.")
@click.option("--sample", type=click.IntRange(0), default=10_000, show_default=True, help="Bins to count; 0 is all.")
@click.option("--pack-size", type=click.IntRange(1), help="For the fill of a file that does not record it.")
@click.option(
    "--split", type=click.Choice(["train", "validation"]), default="train", show_default=True, help="Of a folder."
)
def inspect(**flags: Any) -> None:
    """Show the first bins of a file or folder with their trained tokens, then histograms of fill and length.

    \b
    Examples:
      streampack inspect packed/
      streampack inspect packed/ --bin 81234 --bin 907
      streampack inspect sft.parquet --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from stream.cli.inspecting import run_inspect

    run_inspect(**flags)


@streampack.command()
@click.argument("output")
def verify(output: str) -> None:
    """Check a folder's checksums, counts and rows, and that every shard is there and finished. Or check one file."""
    from stream.dataset.folder import Folder
    from stream.dataset.outputs import is_folder
    from stream.dataset.verify import check_file, find_faults

    if not is_folder(output):
        counts, has_layout = check_file(output)
        limit = "" if has_layout else "; it records no checksums, pack size or vocabulary to hold them against"
        click.echo(f"{printable(output)}: ok: {counts.bins:,} bins, {counts.tokens:,} tokens{limit}")
        return
    opened, faults = Folder.open(output), 0
    for fault in find_faults(opened):
        _complain(fault)
        faults += 1
    if faults:
        raise click.exceptions.Exit(1)
    parts = [part for _, part in opened.parts()]
    bins, tokens = sum(part.bins for part in parts), sum(part.tokens for part in parts)
    click.echo(f"{printable(output)}: ok: {len(parts):,} parts, {bins:,} bins, {tokens:,} tokens")


def _complain(message: str) -> None:
    click.echo(f"streampack: error: {printable(message)}", err=True)


def _status() -> int:
    try:
        with streampack.make_context("streampack", sys.argv[1:]) as context:
            streampack.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        _complain(f"{error.format_message()} See --help.")
        return 2
    except StreamError as error:
        _complain(str(error))
        return 2 if isinstance(error, SettingsError) else 1
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (MemoryError, OSError) as error:
        _complain(str(error) or "out of memory")
        return 1
    return 0


def main() -> NoReturn:
    # NumPy's BLAS would start a spinning thread for each core, and nothing here multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    tune_process()
    speak_of_flags()
    status = _status()
    sys.stderr.flush()
    # All output is closed by now. A normal exit would wait for a batch still being tokenized, then free its tables.
    os._exit(status)
