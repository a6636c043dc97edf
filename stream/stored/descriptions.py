"""What tells a trainer of all the parts of a folder, in the formats that are a saved dataset."""

from stream.formats import FORMATS
from stream.stored.manifest import Manifest


def description_of(shards: list[Manifest], count: int) -> dict[str, bytes]:
    """Its files, in the order to write them in. None until all `count` shards have finished one and the same job."""
    saved = FORMATS[shards[0].settings["format"]].saved_as
    if saved is None or len(shards) < count or any(not each.complete or shards[0].differences(each) for each in shards):
        return {}
    return saved.files((part.split, part.files[0].name, part.files[0].sha256) for each in shards for part in each.parts)
