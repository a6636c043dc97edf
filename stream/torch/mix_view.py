"""The class of `as_dataset`'s view of a mix. It has a module of its own, since it needs `datasets` to be imported."""

import sys
from typing import Any

from stream.errors import SettingsError, import_extra

datasets: Any = import_extra("datasets", "datasets")


class MixView(datasets.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        if (mix := getattr(self, "viewed", None)) is not None:
            mix._refuse_shuffler(sys._getframe().f_back)
        return int(super().__len__())

    def select(self, *args: Any, **kwargs: Any) -> Any:
        """Shuffling, sorting and splitting come here too."""
        raise SettingsError(
            "a mix has its own order, which a selection would lose; make a shorter one with phases_until"
        )
