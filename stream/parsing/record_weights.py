"""Takes the weight of each whole record from the raw records, for `--loss-weights data`. Any shape may have one."""

from stream.errors import BadRecord
from stream.model.batches import Batch
from stream.parsing import spellings
from stream.parsing.parser import readable_fields
from stream.parsing.shapes import shape_of
from stream.parsing.switches import read_switch
from stream.reading.packed import PackedSequence
from stream.reading.raw_records import Raw
from stream.settings import Settings


def with_record_weights(batch: Batch[Raw], settings: Settings) -> Batch[Raw]:
    if settings.loss_weights != "data":
        return batch
    keys = sorted(set(spellings.WEIGHT_KEYS) - {*(settings.ignore_fields or ()), *settings.field_paths})
    weights, records = dict[int, float](), list(batch.records)
    for place, (line, raw) in enumerate(zip(batch.lines, batch.records, strict=True)):
        fields = {} if isinstance(raw, PackedSequence) else readable_fields(raw)
        # A list has a weight for each turn. pandas writes a missing value as NaN, which is unequal to itself.
        given = [
            key for key in keys if (value := fields.get(key)) is not None and value == value and type(value) is not list
        ]
        if shape_of(fields) in ("text", "input_ids"):  # It has no turns, so that a list is of the wrong type.
            given += [key for key in keys if type(fields.get(key)) is list]
        try:
            switches = [read_switch(key, fields[key], weighs=True) for key in given]
        except BadRecord as bad:
            records[place] = bad.with_traceback(None)
            continue
        for key, weight in switches:
            weights[line] = weights.get(line, 1.0) * weight
            if not weight:
                records[place] = BadRecord("switched-off", f"{key!r} is 0", fault=False)
    return batch.holding(records, record_weights=weights)
