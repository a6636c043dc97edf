"""Writes docs/flags.md and docs/api.md from the declarations. A test holds them to being current."""

import ast
from collections.abc import Iterator
from pathlib import Path

import click

import stream
from stream.cli.commands import streampack
from stream.cli.topics import TopicalCommand

ROOT = Path(stream.__file__).parent
NOTICE = "<!-- Made by scripts/make_reference.py. Change the declarations, and run that. -->"

# Every other public name comes last.
API_TOPICS = {
    "Packing": "pack PackRun pack_to_file pack_to_folder pack_to_file_sync pack_to_folder_sync Settings Stats",
    "Bins": "Bin Source Bins",
    "Training": "BinDataset BinMix Phase BinSampler BinReader",
    "Recipes": "load_recipe Recipe RecipeSource SourceStats",
    "Errors": "StreamError SettingsError DataError ResumeError",
    "Lengths alone": "pack_lengths BinManager",
}
# These members are for the package's own use. Of the classes that are named alone, so are all.
INTERNAL = {
    *("Settings", "Options", "Recipe.settings", "RecipeSource.settings"),
    *("Batch.holding", "Batch.changed", "Batch.settle", "Batch.before", "Batch.since", "SourceStats.end_epochs"),
    *(f"Batch.{name}" for name in ("notes", "weight", "vocabulary", "progress", "met", "ends", "masked", "origin")),
    *("Batch.held_out", "Batch.sources", "Bins.flushed", "Bins.inputs", "Bins.held_out_of", "Sequence.tied"),
    *(f"Columns.{name}" for name in ("between", "of", "coming_from", "take", "trained", "values", "tied")),
    *("RowLayout.run_bins", "RowLayout.slots_of"),
    *("Stats.total", "Stats.update_shares", "Stats.update_fill", "Source.kept_json"),
    *(f"TrainerMixin.{name}" for name in ("save_model", "get_resumed_dataloader")),
    *("PairsMixin.prediction_step", "PairsMixin.compute_loss"),
}


def flags_page() -> Iterator[str]:
    yield f"# Flags\n\n{NOTICE}"
    yield (
        "A flag of `pack` is also a keyword in Python and a key of a recipe, in snake case: `--pack-size` is "
        "`pack_size`.\nOnly the command and a recipe take `-o`, `--out-dir`, `--stats`, `--quiet` and those of Ray."
    )
    for name, command in streampack.commands.items():
        arguments = [each.metavar or each.name.upper() for each in command.params if isinstance(each, click.Argument)]
        yield f"## `streampack {name} {' '.join(arguments)}`"
        yield " ".join(command.help.partition("\b")[0].split())
        if name == "lengths":
            yield "It takes the flags of `pack`, and these:"
            yield _table([each for each in command.params if each.name in ("sample", "report")])
        elif isinstance(command, TopicalCommand):
            for topic, flags in command.topics():
                yield f"### {topic.value}\n\n{_table(flags)}"
        elif flags := [each for each in command.params if isinstance(each, click.Option)]:
            yield _table(flags)


def _table(flags: list[click.Option]) -> str:
    rows = ["| Flag | Meaning |", "|---|---|"]
    for each in flags:
        choices = getattr(each.type, "choices", ())
        value = "" if each.is_flag else each.metavar or ("NAME" if choices else "N")
        meaning = [each.help, f"One of {', '.join(f'`{choice}`' for choice in choices)}." * bool(choices)]
        meaning.append(f"By default `{each.default}`." * bool(each.show_default))
        names = ", ".join(each.opts + each.secondary_opts)
        rows.append(f"| `{' '.join(filter(None, [names, value]))}` | {' '.join(filter(None, meaning))} |")
    return "\n".join(rows)


def api_page() -> Iterator[str]:
    yield f"# Python API\n\n{NOTICE}"
    yield (
        "`**options` are the [flags](flags.md) in snake case, and [`transform` and `after`](python.md#your-own-stage)."
        "\n[Python](python.md) shows these names in use."
    )
    topics = {topic: names.split() for topic, names in API_TOPICS.items()}
    placed = {"nemo", "stages", *(name for names in topics.values() for name in names)}
    topics["What a stage of your own meets"] = [name for name in stream.__all__ if name not in placed]
    for topic, names in topics.items():
        yield f"## {topic}"
        for name in names:
            yield from _entry("stream", name)
    for module in ("stream.torch", "stream.stages", "stream.nemo"):
        yield f"## `{module}`\n\n{ast.get_docstring(_source(module))}"
        [names] = [node.value for node in _source(module).body if ast.unparse(node).startswith("__all__")]
        for name in ast.literal_eval(names):
            yield from _entry(module, name)


def _source(module: str) -> ast.Module:
    """Read and not imported, so that this needs no torch."""
    path = ROOT.joinpath(*module.split(".")[1:])
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())


def _definition(module: str, name: str) -> ast.ClassDef | ast.FunctionDef:
    tree = _source(module)
    if own := [node for node in tree.body if getattr(node, "name", None) == name]:
        return own[0]
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return _definition(next(node.module for node in imports if name in [each.name for each in node.names]), name)


def _entry(module: str, name: str) -> Iterator[str]:
    node = _definition(module, name)
    yield f"### `{module}.{name}`"
    body = node.body if isinstance(node, ast.ClassDef) else []
    body = [each for each in body if name not in INTERNAL and f"{name}.{_name_of(each)}" not in INTERNAL]
    declared = [_signature(each, name) for each in body if getattr(each, "name", "") == "__init__"]
    fields = [each for each in body if isinstance(each, ast.AnnAssign) and not each.target.id.startswith("_")]
    declared += [f"{each.target.id}: {_plain(each.annotation)}" for each in fields]
    if declared := declared if isinstance(node, ast.ClassDef) else [_signature(node, name)]:
        yield "\n".join(["```text", *declared, "```"])
    yield ast.get_docstring(node)
    members = [each for each in body if not getattr(each, "name", "_").startswith("_")]
    yield "\n".join(_member(each) for each in members)


def _name_of(node: ast.stmt) -> str:
    return node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "")


def _member(node: ast.FunctionDef) -> str:
    is_property = "property" in map(ast.unparse, node.decorator_list)
    shown = f"{node.name}: {_plain(node.returns)}" if is_property else _signature(node, node.name, inline=True)
    return f"- `{shown}` {' '.join((ast.get_docstring(node) or '').split())}".rstrip()


def _signature(node: ast.FunctionDef, name: str, *, inline: bool = False) -> str:
    given = node.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    shown = [_parameter(*each) for each in zip(given.args, defaults, strict=True) if each[0].arg not in ("self", "cls")]
    shown += ["*"] * bool(given.kwonlyargs) + list(map(_parameter, given.kwonlyargs, given.kw_defaults))
    shown += [f"**{given.kwarg.arg}"] if given.kwarg else []
    listed = ", ".join(shown)
    if len(listed) > 80 and not inline:
        listed = "".join(f"\n    {each}," for each in shown) + "\n"
    result = "" if node.name == "__init__" else f" -> {_plain(node.returns)}"
    return f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}({listed}){result}"


def _parameter(parameter: ast.arg, default: ast.expr | None) -> str:
    return f"{parameter.arg}: {_plain(parameter.annotation)}" + (f" = {ast.unparse(default)}" if default else "")


def _plain(annotation: ast.expr) -> str:
    return annotation.value if isinstance(getattr(annotation, "value", None), str) else ast.unparse(annotation)


def pages() -> dict[str, str]:
    made = {"flags.md": flags_page(), "api.md": api_page()}
    return {name: "\n\n".join(filter(None, paragraphs)) + "\n" for name, paragraphs in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parents[1] / "docs" / name).write_text(text)
