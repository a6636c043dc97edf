"""What transformers' `Trainer` and its subclasses need to train on bins exactly."""

import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any

from stream.dataset.mix import mix_in
from stream.dataset.sampler import BinSampler
from stream.errors import ResumeError, SettingsError, import_extra
from stream.formats.rows import EXTRAS
from stream.model.records import IGNORED_LABEL
from stream.torch.boundaries import check_boundaries
from stream.torch.collator import COLUMNS
from stream.torch.datasets_view import as_dataset
from stream.torch.iterables import LiveDataset, PackedDataset
from stream.torch.token_loss import TokenLoss

torch: Any = import_extra("torch", "torch")

_ORDER_FILE = "bin_order.json"
_OLDEST_TRANSFORMERS = (4, 57)
_FILLER = {"input_ids": [0, 0], "labels": [IGNORED_LABEL] * 2, "seq_lengths": [2]}
# A release that has renamed one of these would pass the mixin by, and say nothing.
_PRIVATE_HOOKS = (
    "_get_dataloader",
    "_get_num_items_in_batch",
    "_get_train_sampler",
    "_inner_training_loop",
    "_load_optimizer_and_scheduler",
    "_prepare_inputs",
    "_set_signature_columns_if_needed",
)


class TrainerMixin(TokenLoss):
    """Goes before the trainer among a class's bases: `class Trainer(TrainerMixin, transformers.Trainer)`.

    The trainer then takes bins in the order of a `BinSampler`, resumes at any world size, never lets the model use a
    cache, applies `loss_weights`, and weights its evaluation loss by tokens. It refuses a model that fails
    `check_boundaries`, unless `checks_boundaries` is set to False. It needs transformers 4.57 or later.

    A plain `Trainer` also keeps the sequences of `collate` apart. But it repeats and skips bins if it resumes with
    another batch, seed or dataset, its `eval_loss` is a mean of each batch's mean, and it needs
    `remove_unused_columns=False` for rows from `datasets`. In transformers 5.27 its ranks do not share their gradients
    if `evaluate()` comes before `train()`.

    The mixin refuses to resume with another seed, data or number of bins in a step. To go on with other data, such as a
    folder that has grown, pass `ignore_data_skip=True`, which begins the epoch again. If that was in mid-epoch, the
    run's later checkpoints need it too, since `Trainer` finds its place from the number of steps. It also refuses
    `dataloader_in_order=False` with several workers, and sampling by length, since neither resumes exactly.

    It refuses weights with `compute_loss_func`, `label_smoothing_factor`, a `loss_type` other than `nll`,
    `average_tokens_across_devices=False`, context or sequence parallelism, a model that does not take
    `num_items_in_batch`, and a collator or `compute_loss` that passes them by.

    Of a `BinMix` it logs the tokens used of each source, and without an `eval_dataset` each one's validation loss.
    """

    checks_boundaries = True
    _is_checked = False
    # That of the latest `train()`. It is None for a dataset without a length.
    _order: BinSampler | None = None
    # The steps by which the order lags behind the log, once `ignore_data_skip` has begun an epoch again.
    _lag = 0
    # A row without loss, which makes up the last batches of an evaluation.
    _filler: Any = _FILLER

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        version = sys.modules["transformers"].__version__
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if release < _OLDEST_TRANSFORMERS:
            raise SettingsError(f"TrainerMixin needs transformers 4.57 or later, not {version}")
        for name in _PRIVATE_HOOKS:
            if not hasattr(super(), name):
                raise SettingsError(
                    f"TrainerMixin must come before a Trainer that has {name}, which it did not find in transformers "
                    f"{version}"
                )
        given = inspect.signature(super().__init__).bind_partial(*args, **kwargs)
        data = given.arguments.get("train_dataset")
        if (
            (mix := mix_in(data)) is not None
            and given.arguments.get("eval_dataset") is None
            and (held := mix.validation)
        ):
            splits = {name: each if mix is data else as_dataset(each) for name, each in held.items()}
            given.arguments["eval_dataset"] = splits
            args, kwargs = given.args, given.kwargs
        super().__init__(*args, **kwargs)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's own preparation drops the columns that it does not know."""
        for name in set(EXTRAS).intersection(getattr(dataset, "column_names", None) or ()):
            raise SettingsError(
                f'TRL would drop the rows\' {name}; set dataset_kwargs={{"skip_prepare_dataset": True}}'
            )
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (mix := mix_in(self.train_dataset)) is not None:
            used = mix.tokens_used(self.state.global_step * self._global_batch)
            logs |= {f"tokens_{name}": tokens for name, tokens in used.items()}
        super().log(logs, *args, **kwargs)

    def bins_of_step(self, step: int) -> list[int]:
        """The indices into `train_dataset` of the step that the log calls `step`. The first is 1."""
        if self._order is None:
            self._get_train_sampler()
        if self._order is None or self._strategy != "random":
            raise SettingsError("only a dataset with a length, in random order, has bins that are known by step")
        return self._order.bins_of_step(step - 1 - self._lag)

    @property
    def _strategy(self) -> str:
        """Under "random" the order is a sampler's, which takes a mix in sequence."""
        strategy = str(getattr(self.args, "train_sampling_strategy", "random"))
        return "random" if strategy == "sequential" and mix_in(self.train_dataset) is not None else strategy

    @property
    def _global_batch(self) -> int:
        if self.accelerator.split_batches:
            return int(self._train_batch_size * self.args.gradient_accumulation_steps)
        return int(self.get_total_train_batch_size(self.args))

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        self._order, self._lag = None, 0
        if not self.args.auto_find_batch_size:  # Some releases take the checkpoint's, which was for other ranks.
            self._train_batch_size = batch_size = self.args.train_batch_size
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not is_sharded:
            # After `evaluate()`, accelerate takes the model for prepared, and ranks would not share their gradients.
            self.model._is_accelerate_prepared = False
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        data = self.train_dataset if train_dataset is None else train_dataset
        if _is_iterable(data):
            return super()._get_train_sampler(data)
        if self._strategy not in ("random", "sequential"):
            raise SettingsError(
                f"train_sampling_strategy={self._strategy!r} cannot resume exactly, and bins are alike in length"
            )
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        # It gets no rank, since accelerate deals its batches out.
        order = _TrainerOrder(data, seed=seed, global_batch=self._global_batch)
        if mix_in(data) is not None:
            self._require_one_pass(len(order) // self._global_batch)
        if self._order is None or not self.is_in_train:  # A callback may ask for a loader of its own.
            self._order = order
        # In sequential order it only names the data and the steps of a checkpoint.
        return order if self._strategy == "random" else super()._get_train_sampler(data)

    def _require_one_pass(self, steps: int) -> None:
        if self.args.max_steps > steps or (self.args.max_steps <= 0 < self.args.num_train_epochs - 1):
            raise SettingsError(
                f"a mix is trained on once, in {steps:,} steps: set num_train_epochs=1, or max_steps to at most that"
            )

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if self.args.n_gpu > 1:
            raise SettingsError(
                "DataParallel cannot divide a packed batch; start a process for each GPU, with torchrun"
            )
        is_in_order = getattr(self.args, "dataloader_in_order", True) or self.args.dataloader_num_workers < 2
        if description == "Training" and not is_in_order:
            raise SettingsError(
                "with dataloader_in_order=False, no step has known bins, and resuming would repeat and skip some"
            )
        if isinstance(dataset, PackedDataset | LiveDataset) and self.args.world_size > 1:
            raise SettingsError(f"{type(dataset).__name__} and Trainer would both divide the bins; use BinDataset")
        # Dispatching cuts each tensor along its first dimension, the list of boundaries too.
        self.accelerator.dataloader_config.dispatch_batches = False
        is_uneven = self.args.world_size > 1 or self.args.dataloader_drop_last
        if description == "Evaluation" and is_uneven and not _is_iterable(dataset):
            dataset = _Filled(dataset, batch_size * self.args.world_size, self._filler)
        return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *COLUMNS]))

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self._order is not None and self.is_in_train and self.args.should_save and output_dir is not None:
            state = self._order.state_dict(step=self.state.global_step - self._lag)
            Path(output_dir, _ORDER_FILE).write_text(json.dumps(state))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            try:
                self._resume_order(Path(checkpoint))
            except ResumeError as error:
                advice = ". ignore_data_skip=True begins the epoch again" * (mix_in(self.train_dataset) is None)
                raise ResumeError(f"{checkpoint}: {error}{advice}") from None
        super()._load_optimizer_and_scheduler(checkpoint)

    def _resume_order(self, checkpoint: Path) -> None:
        """Trainer finds its place from the number of steps alone, which is right only if they were the same steps."""
        if (order := self._order) is None:
            if not self.args.ignore_data_skip:
                raise ResumeError("an iterable dataset has no saved place, as a BinDataset has")
            return
        # Not every release has loaded its own state by now.
        step = self.state.load_from_json(checkpoint / "trainer_state.json").global_step
        epoch, into_epoch = divmod(step, len(order) // self._global_batch)
        if self.args.ignore_data_skip and mix_in(self.train_dataset) is not None:
            raise ResumeError("ignore_data_skip=True would repeat the start of a mix, and never reach its end")
        if self.args.ignore_data_skip:
            self._lag = into_epoch
        else:
            try:
                order.load_state_dict(json.loads((checkpoint / _ORDER_FILE).read_bytes()))
            except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
                raise ResumeError(f"it has no readable {_ORDER_FILE}, so its order of bins is unknown") from None
            if order.step != step:
                raise ResumeError("its run began an epoch again, so its number of steps does not give its place")
        # Trainer goes on from the epoch's start. Its own `set_epoch` does not reach the sampler in every release.
        order.load_state_dict(order.state_dict(step=0) | {"epoch": epoch})

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """accelerate's own skipping walks the whole way there. transformers has this hook from 5.25."""
        if self._order is None or self._strategy != "random":
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._order.seek(step=self.state.global_step)
        return dataloader

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_once(model)
        return super().training_step(model, *args, **kwargs)

    def prediction_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_once(model)
        return super().prediction_step(model, *args, **kwargs)

    def _check_once(self, model: Any) -> None:
        """Only in a step is the model on its device, in its precision, and wrapped for its ranks."""
        if self.checks_boundaries and not self._is_checked:
            try:
                self._check_boundaries(model)
            except SettingsError as error:
                raise SettingsError(f"{error}. To train regardless, set trainer.checks_boundaries = False") from None
            self._is_checked = True

    def _check_boundaries(self, model: Any) -> None:
        check_boundaries(model, self.args.device)

    def _prepare_inputs(self, inputs: Any) -> Any:
        if "position_ids" not in inputs or inputs.get("attention_mask") is not None:
            raise SettingsError("this batch does not keep sequences apart; give data_collator=stream.torch.collate")
        # For TRL's collator. Trainer turns the cache off in the config, but not in the inner one of a multimodal model.
        return super()._prepare_inputs({**inputs, "use_cache": False})


class _TrainerOrder(BinSampler):
    def set_epoch(self, epoch: int) -> None:
        """In some releases of accelerate, the loader that skips batches has forgotten the epoch, and asks for 0."""
        super().set_epoch(max(epoch, self._resumed_epoch))


def _is_iterable(data: Any) -> bool:
    return isinstance(data, torch.utils.data.IterableDataset) or not hasattr(data, "__len__")


class _Filled:
    """A dataset made up to whole batches on every rank with rows that have no loss.

    Otherwise accelerate fills the last batches with bins that were already counted, or `drop_last` leaves some out.
    """

    def __init__(self, data: Any, multiple: int, filler: Any) -> None:
        self._data, self._multiple, self._filler = data, multiple, filler

    def __len__(self) -> int:
        return -(-len(self._data) // self._multiple) * self._multiple

    def __getitem__(self, index: int) -> Any:
        if len(self._data) <= index < len(self):
            return self._filler
        return self._data[index]
