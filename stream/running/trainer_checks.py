"""Outputs that are valid, and that their trainer would still get wrong."""

import logging

from stream.dataset.packed_inputs import PackedInput
from stream.errors import SettingsError, worded
from stream.formats import FORMATS
from stream.planning.plan import Plan
from stream.stored.manifest import Manifest

log = logging.getLogger("stream")


def refuse_repeats(plan: Plan) -> None:
    """Megatron's own split holds out the last documents, which a later epoch shares with the first."""
    is_decided = plan.settings.validation is not None or plan.inheritance.splits
    if is_decided or not FORMATS[plan.settings.format or "jsonl"].has_documents:
        return
    packed = [each for each in plan.schedule.listed if isinstance(each, PackedInput)]
    repeated = [f"source {each.source.name!r}" for each in plan.sources if each.source.epochs > 1]
    repeated += [f"a source of {each.folder}" for each in packed if each.has_repeats]
    if repeated:
        raise SettingsError(
            f"{repeated[0]} has more than one epoch, so Megatron's own split would hold out documents that it also "
            "trains on; hold some out here with --validation and --out-dir, or pass --validation 0 if none is wanted"
        )


def warn_of_several_parts(manifest: Manifest) -> None:
    """Only a size of parts that the user chose, or that of an earlier release, leads here."""
    is_several = manifest.settings["shard"] or sum(part.split == "train" for part in manifest.parts) > 1
    if is_several and FORMATS[manifest.settings["format"]].reads_one_file:
        advice = "to join them, pack this folder into a new one without --part-bins"
        log.warning("%s", worded(f"NeMo reads one file for each split, and here there are several; {advice}"))
