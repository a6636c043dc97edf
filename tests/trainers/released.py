"""Loads the readers and collators of trainers from their released wheels, on a CPU.

The wheels are unpacked side by side in the folder that STREAMPACK_TRAINER_SOURCES names. Their packages' initializers
import a GPU stack, so those are skipped. The modules in _RUN run unchanged, and any other is a mock.
Megatron-core's one compiled module is built from the wheel's own source, since its binary suits one Python alone.
"""

import importlib
import importlib.abc
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

_RUN = {
    "nemo.utils.sequence_packing_utils",
    "nemo.collections.llm.gpt.data.core",
    "megatron.core.msc_utils",
    "megatron.core.datasets.blended_dataset",
    "megatron.core.datasets.blended_megatron_dataset_builder",
    "megatron.core.datasets.blended_megatron_dataset_config",
    "megatron.core.datasets.gpt_dataset",
    "megatron.core.datasets.helpers",
    "megatron.core.datasets.indexed_dataset",
    "megatron.core.datasets.megatron_dataset",
    "megatron.core.datasets.object_storage_utils",
    "megatron.core.datasets.utils",
    "megatron.bridge.data.datasets.gpt_sft",
    "megatron.bridge.data.packing.config",
    "megatron.bridge.data.packing.gpt_sft",
    "megatron.bridge.data.packing.parquet",
    "megatron.bridge.data.packing.paths",
    "megatron.bridge.utils.safe_pickle",
    "addict.addict",
    "axolotl.core.builders.causal",
    "axolotl.utils.collators.batching",
    "axolotl.utils.data.sft",
    "axolotl.utils.data.shared",
    "axolotl.utils.data.wrappers",
    "axolotl.utils.dict",
    "llamafactory.data.collator",
    "llamafactory.data.data_utils",
    "llamafactory.data.loader",
    "llamafactory.extras.constants",
    "llamafactory.extras.misc",
    "llamafactory.hparams.data_args",
    "torchtitan.components.data.collators",
    "torchtitan.components.data.dataset",
    "torchtitan.components.data.loader",
    "torchtitan.components.data.types",
    "torchtitan.components.loss",
    "torchtitan.config.configurable",
    "torchtitan.models.deepseek_v3.mtp",
}
# Those that are mocked where they are not run. The last two are what torchtitan imports.
_PACKAGES = {name.partition(".")[0] for name in _RUN} | {"grain", "spmd_types"}
# Names that a package takes from one of its modules.
_EXPORTS = {
    "addict": {"Dict": "addict"},
    "axolotl.utils.collators": dict.fromkeys(
        ["DataCollatorForSeq2Seq", "BatchSamplerDataCollatorForSeq2Seq", "V2BatchSamplerDataCollatorForSeq2Seq"],
        "batching",
    ),
    "torchtitan.config": {"Configurable": "configurable"},
}
# These cannot be mocks: whatever derives from a mock, or is decorated by one, is a mock too.
_STAND_INS = {"Dataset": object, "TrainerBuilderBase": object}
_STAND_INS |= {name: type(name, (), {"Config": object}) for name in ("Decoder", "TransformerBlock")}
_STAND_INS |= {"local_compile": lambda *given, **named: lambda function: function, "is_pillow_available": lambda: False}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, sources):
        self._sources = sources

    def find_spec(self, name, path, target=None):
        if name in _RUN:
            return importlib.util.spec_from_file_location(name, self._sources / f"{name.replace('.', '/')}.py")
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in _PACKAGES else None

    def exec_module(self, module):
        mock, exports = MagicMock(name=module.__name__, **_STAND_INS), _EXPORTS.get(module.__name__, {})
        module.__getattr__ = lambda name: getattr(
            _load(f"{module.__name__}.{exports[name]}") if name in exports else mock, name
        )


@cache
def _install():
    sources = Path(os.environ.get("STREAMPACK_TRAINER_SOURCES", ""))
    if not (sources / "nemo" / "utils").is_dir():
        raise RuntimeError("STREAMPACK_TRAINER_SOURCES must name the unpacked wheels; scripts/test --trainers sets it")
    sys.meta_path.insert(0, _Importer(sources))
    return sources


@cache
def _compile_megatron_helpers():
    """It needs a C++ compiler. The headers of pybind11 come with torch."""
    import torch

    name, source = "megatron.core.datasets.helpers_cpp", _install() / "megatron/core/datasets/helpers.cpp"
    flags = ["-shared", "-fPIC", "-std=c++17", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    flags += [f"-I{sysconfig.get_path('include')}", f"-I{Path(torch.__file__).parent / 'include'}"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "helpers_cpp.so")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        spec = importlib.util.spec_from_file_location(name, library)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _load(name):
    assert name in _RUN
    _install()
    return importlib.import_module(name)


def nemo_packing_utils():
    """NeMo's `sequence_packing_utils`. It needs NumPy and tqdm alone."""
    return _load("nemo.utils.sequence_packing_utils")


def nemo_datasets():
    return _load("nemo.collections.llm.gpt.data.core")


def bridge_packing(module):
    """A module of `megatron.bridge.data.packing`."""
    return _load(f"megatron.bridge.data.packing.{module}")


def megatron_indexed_dataset():
    return _load("megatron.core.datasets.indexed_dataset")


def megatron_gpt_dataset():
    _compile_megatron_helpers()
    _load("megatron.core.datasets.helpers")  # `GPTDataset` takes it from its package, which would hand out a mock.
    return _load("megatron.core.datasets.gpt_dataset")


def megatron_dataset_builder():
    return _load("megatron.core.datasets.blended_megatron_dataset_builder")


def axolotl(module):
    return _load(f"axolotl.{module}")


def llama_factory(module):
    return _load(f"llamafactory.{module}")


def torchtitan(module):
    """After this, `stream.torch.titan` can be imported."""
    return _load(f"torchtitan.{module}")
