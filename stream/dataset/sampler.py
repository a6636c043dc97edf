"""The order in which ranks train on bins, and a place in it that can be saved."""

import logging
import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property

from stream.dataset.accelerate_states import guard_save_state
from stream.dataset.calling_loader import Loader, calling_loader, processes_in_job
from stream.dataset.fingerprint import fingerprint_of
from stream.dataset.mix import BinMix, mix_in
from stream.dataset.permutation import Permutation
from stream.errors import ResumeError, SettingsError

log = logging.getLogger("stream")

_ONCE = "a mix is trained on once; to go on past its end, give it another phase"


class BinSampler:
    """This rank's indices into `data`. Each epoch has one order, and ranks take turns along it.

    `global_batch` is the number of bins in an optimizer step, over all ranks and accumulated batches. An epoch ends
    with its last whole step, so every world size sees the same steps. Without it, an epoch ends with the last whole
    turn of the ranks. The `left_over` bins are others in each epoch.

    `len` is this rank's share of a whole epoch, also after resuming, so that a schedule made from it stays the same.

    A `BinMix` is taken in its own order, whatever the seed, and has one epoch. Its state loads into any mix that is the
    same up to its place.

    A state names its data by `data.fingerprint`, a text that a dataset may have, or else by a sample of its bins.
    """

    def __init__(
        self,
        data: Sized,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        global_batch: int | None = None,
    ) -> None:
        self._has_rank = world_size is not None
        if rank in (None, 0) and world_size in (None, 1):
            rank, world_size = 0, 1
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise SettingsError(f"give a world_size and a rank from 0 to world_size - 1, not {rank} of {world_size}")
        if global_batch is not None and (global_batch < 1 or global_batch % world_size):
            raise SettingsError(f"global_batch must be a multiple of world_size, {world_size}, not {global_batch}")
        self._data, self._bins, self._seed = data, len(data), operator.index(seed)
        self._mix = mix_in(data)
        self._rank, self._world_size, self._global_batch = rank, world_size, global_batch
        self._turn = global_batch or world_size
        if 0 < self._bins < self._turn:
            raise SettingsError(f"one step takes {self._turn} bins, and there are only {self._bins}")
        self.left_over = self._bins % self._turn
        # torchdata's loader begins a pass only to drop it, if its state was saved after its last batch.
        self._expects_false_start = False
        # The epoch that was resumed. Going back before it would repeat bins.
        self._resumed_epoch = 0
        # What `set_epoch` was last given, until a pass begins.
        self._asked_epoch: int | None = None
        self._has_loaded = self._has_saved = self._counts_steps = self._is_guarded = False
        # `seek` or `load_state_dict` has chosen where the next pass begins.
        self._is_placed = False
        self._move(0, 0)

    @cached_property
    def _fingerprint(self) -> int:
        return fingerprint_of(self._data)

    def _move(self, epoch: int, consumed: int) -> None:
        self._epoch = epoch
        # In bins of all ranks: where the pass begins, how far it has been drawn, and how far `finish_step` has come.
        self._start = self._consumed = self._trained = consumed
        self._is_ahead = self._has_ended = False
        self._pass: object = None

    def __len__(self) -> int:
        return (self._bins - self.left_over) // self._world_size

    @property
    def epoch(self) -> int:
        """The epoch of the next pass. After resuming, loop from here."""
        return self._epoch + 1 if self._waits_at_end else self._epoch

    @property
    def _waits_at_end(self) -> bool:
        """It was resumed at an epoch's end, and goes on with the next unless the caller's loop asks for this one."""
        return self._start == self._bins > 0 and self._asked_epoch != self._epoch and self._mix is None

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. The epoch that was resumed keeps its place."""
        if (epoch := operator.index(epoch)) < 0:
            raise SettingsError(f"an epoch cannot be negative, as {epoch} is")
        if epoch and self._mix is not None:
            raise SettingsError(_ONCE)
        if epoch < self._resumed_epoch:
            raise ResumeError(
                f"this sampler was resumed in epoch {self._resumed_epoch}, so epoch {epoch} would repeat bins: loop "
                "from sampler.epoch, and call set_epoch on the loader if accelerate prepared it"
            )
        if epoch != self._epoch:
            self._move(epoch, 0)
        self._asked_epoch = epoch

    @property
    def step(self) -> int:
        """The steps of all epochs that lie behind, as `finish_step`, `seek` and `load_state_dict` have told it."""
        return self._epoch * (self._bins // self._step_size) + self._trained // self._step_size

    @property
    def _step_size(self) -> int:
        if self._global_batch is None:
            raise SettingsError("to count in steps, give BinSampler the global_batch")
        return self._global_batch

    def finish_step(self) -> None:
        """Call it after each optimizer step. `state_dict()` is then exact, however far a loader draws ahead."""
        if self._trained + self._step_size > self._consumed:
            raise self._overcount()
        self._trained += self._step_size
        self._counts_steps = True

    def _overcount(self) -> SettingsError:
        return SettingsError(
            f"that is more than the {self._consumed} bins that were drawn in epoch {self._epoch}, so resuming would "
            f"skip some: count optimizer steps, each of global_batch={self._global_batch} bins over all ranks"
        )

    def __iter__(self) -> Iterator[int]:
        loader = calling_loader()
        self._check_division(loader)
        self._check_resumable(loader)
        self._is_placed = False
        if self._mix is not None:
            self._start = self._place_in_mix(loader)
        elif self._waits_at_end:
            self._move(self._epoch + 1, 0)
        elif self._start == self._bins > 0:
            if loader.is_prepared:  # After an empty pass, accelerate would ask for the same epoch for ever.
                raise ResumeError(f"epoch {self._epoch} is over: call set_epoch({self._epoch + 1}) on the loader")
            return
        elif self._has_ended and self._asked_epoch is None:
            log.warning("epoch %d begins again, in the same order: call set_epoch before each pass", self._epoch)
        start, ranks = self._start, self._world_size
        self._move(self._epoch, start)
        self._asked_epoch, self._is_ahead = None, loader.runs_ahead
        self._pass = this_pass = object()
        places = range(start + self._rank, self._bins - (self._bins - start) % self._turn, ranks)
        for index in self._indices(self._epoch, places):
            if self._pass is not this_pass:
                raise SettingsError("the sampler was moved or begun again during this pass: leave the loop first")
            self._consumed += ranks
            yield index
        if self._pass is this_pass and self._mix is None:
            self._start, self._consumed, self._has_ended = 0, self._bins, True

    def _place_in_mix(self, loader: Loader) -> int:
        """A mix has one epoch, so another pass goes on where training is."""
        assert self._mix is not None
        read = getattr(loader.dataset, "viewed", loader.dataset)
        if isinstance(read, BinMix) and read.phases != self._mix.phases:
            raise SettingsError("the loader reads another mix than its sampler has; make both anew for a new plan")
        was_false_start = self._expects_false_start and loader.is_stateful and self._pass is not None
        if self._pass is None or was_false_start:
            self._expects_false_start &= not was_false_start
            return self._start
        if not self._counts_steps:
            raise SettingsError(
                "another pass over a mix would repeat or skip bins: to go on where training is, call finish_step() "
                "after each optimizer step, and to begin again, call seek(consumed=0)"
            )
        return self._trained

    def _indices(self, epoch: int, places: range) -> Iterable[int]:
        if self._mix is None:
            return Permutation(self._bins, self._seed, epoch).along(places)
        if epoch:
            raise SettingsError(_ONCE)
        return places

    def _check_division(self, loader: Loader) -> None:
        if loader.dispatches:
            raise SettingsError("accelerate would cut the packed batches apart: set dispatch_batches=False")
        if loader.divides and self._world_size > 1:
            raise SettingsError(
                "accelerate divides this loader among the ranks, so the sampler must not: leave out rank and world_size"
            )
        if not self._has_rank and not loader.is_prepared and (processes := processes_in_job()) > 1:
            raise SettingsError(
                f"all {processes} processes would get the same bins: give BinSampler a rank and a world_size "
                "(0 and 1 if that is meant)"
            )
        if self._global_batch is not None and self._global_batch % (batch := loader.batch * self._world_size):
            raise SettingsError(
                f"one batch on each rank makes {batch} bins, so no step can have global_batch={self._global_batch}: "
                "choose the batch size from the number of ranks"
            )

    def _check_resumable(self, loader: Loader) -> None:
        if loader.reorders:
            raise SettingsError("with in_order=False, no step has known bins, and resuming would repeat and skip some")
        if loader.is_prepared and loader.is_stateful:
            raise SettingsError(
                "accelerate's use_stateful_dataloader forgets the epoch and the number of ranks: leave it off, and "
                "call accelerator.register_for_checkpointing(sampler)"
            )
        if loader.skips and 0 < self._start < self._bins:
            raise SettingsError("the sampler is already at its place, so skip_first_batches would skip bins: drop it")
        if loader.is_prepared and not self._is_guarded:
            guard_save_state(self, self._was_saved)
            self._is_guarded = True

    def _was_saved(self) -> bool:
        return self._has_saved

    def seek(self, *, step: int | None = None, consumed: int | None = None) -> None:
        """Begin the next pass after `step` steps of all epochs, or after `consumed` bins of this one, on all ranks.

        It moves within a run, so it must follow `load_state_dict` or `finish_step`.
        """
        place = self._place(step, consumed)
        if (step or consumed) and not (self._has_loaded or self._counts_steps):
            given = f"step={step}" if step else f"consumed={consumed}"
            raise ResumeError(
                "a number alone does not tell whether the data, the seed or the global batch has changed since it was "
                "counted: save the sampler's own state_dict(), and load that before any seek. If you know that none "
                f"has, call sampler.load_state_dict(sampler.state_dict({given}))"
            )
        self._resume(*place)

    def _resume(self, epoch: int, consumed: int) -> None:
        # A longer mix goes on with the bins that this one leaves over, so its place is never rounded.
        is_over = self._bins - consumed < self._turn and self._mix is None
        self._move(epoch, self._bins if is_over else consumed)
        self._resumed_epoch, self._asked_epoch, self._is_placed = epoch, None, True

    def _place(self, step: int | None, consumed: int | None) -> tuple[int, int]:
        if step is not None and consumed is None:
            if self._mix is not None:
                return self._place(None, step * self._step_size)
            epoch, consumed = self._start_of(step)
            # The end of one epoch and not the start of the next, since the caller's loop may still be in the first.
            return (epoch - 1, self._bins) if epoch and not consumed else (epoch, consumed)
        if step is not None or consumed is None:
            raise SettingsError("give either step or consumed")
        if not 0 <= consumed <= self._bins:
            raise SettingsError(f"consumed counts the bins of one epoch, from 0 to {self._bins}, not {consumed}")
        return self.epoch, operator.index(consumed)

    def _start_of(self, step: int) -> tuple[int, int]:
        if step < 0 or not self._bins:
            raise SettingsError(f"there is no step {step}")
        epoch, steps = divmod(operator.index(step), self._bins // self._step_size)
        return epoch, steps * self._step_size

    def bins_of_step(self, step: int) -> list[int]:
        """The indices that all ranks together train on in one step. Steps count from 0, through all epochs."""
        epoch, start = self._start_of(step)
        return list(self._indices(epoch, range(start, start + self._turn)))

    def state_dict(self, *, step: int | None = None, consumed: int | None = None) -> dict[str, int]:
        """The same on every rank. Under a loader that prefetches, call `finish_step` or say how far training is."""
        if step is not None or consumed is not None:
            epoch, consumed = self._place(step, consumed)
            drawn = self._epoch, self._rounded(self._epoch, self._consumed)
            if self._pass is not None and (epoch, self._rounded(epoch, consumed)) > drawn:
                raise self._overcount()
        elif calling_loader().is_stateful or not (self._counts_steps or self._is_ahead):
            epoch, consumed = self._epoch, self._consumed
        elif self._counts_steps:
            epoch, consumed = self._epoch, self._trained
        else:
            raise SettingsError(
                "the loader draws bins ahead of training, so the sampler cannot tell how many were used: "
                "call finish_step() after each optimizer step, or state_dict(step=...) or state_dict(consumed=...)"
            )
        self._has_saved = True
        if self._mix is None:
            consumed, data = self._rounded(epoch, consumed), self._fingerprint
        else:
            data = self._mix._fingerprint_until(consumed)
        order = {"seed": self._seed, "bins": self._bins, "data": data, "global_batch": self._global_batch or 0}
        return order | {"epoch": epoch, "consumed": consumed}

    def _rounded(self, epoch: int, consumed: int) -> int:
        """The end of a pass counts as that of the epoch, so that the epoch is over for fewer ranks too."""
        end_of_pass = self._bins - (self._bins - (self._start if epoch == self._epoch else 0)) % self._turn
        return self._bins if self._bins - consumed < self._world_size or consumed == end_of_pass else consumed

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on from a state that was saved at any world size. One of other data or other steps is refused."""
        self._check_state(state)
        asked, place, was_placed = self._asked_epoch, (self._epoch, self._start), self._is_placed
        self._resume(state["epoch"], state["consumed"])
        self._has_loaded, self._has_saved = True, False
        if not calling_loader().is_stateful:
            return
        self._expects_false_start = state["bins"] - state["consumed"] < self._turn
        # The caller gave this state to the loader earlier, and may have chosen a place or an epoch since.
        self._is_placed = False
        if asked is not None:
            if asked < self._resumed_epoch:
                raise ResumeError(
                    f"this loader was resumed in epoch {self._resumed_epoch}, so epoch {asked} would repeat bins: save "
                    "the epoch beside its state, and loop from that and not from sampler.epoch"
                )
            self.set_epoch(asked)
        if was_placed and self._next_bin(*place) != self._next_bin(self._epoch, self._start):
            raise ResumeError(
                "the loader's state holds another place than the one that the sampler was given: to seek after "
                "resuming, save and load the sampler's state in place of the loader's"
            )

    def _next_bin(self, epoch: int, consumed: int) -> int:
        """The end of one epoch is the same place as the start of the next."""
        return epoch * self._bins + consumed

    def _check_state(self, state: Mapping[str, int]) -> None:
        if any(not isinstance(state.get(key), int) for key in ("seed", "bins", "epoch", "consumed")):
            raise ResumeError("this is not the state of a BinSampler")
        if self._mix is not None:
            self._check_mix(state)
        elif (state["seed"], state["bins"]) != (self._seed, self._bins):
            raise ResumeError(
                f"the state is of {state['bins']} bins with seed {state['seed']}, and this sampler has {self._bins} "
                f"with seed {self._seed}, so their orders differ"
            )
        # A state of the second release has neither of these keys.
        elif "data" in state and state["data"] != self._fingerprint:
            raise ResumeError("the state is of other data, though of as many bins")
        if "global_batch" in state and state["global_batch"] != (self._global_batch or 0):
            raise ResumeError(
                f"the state has global_batch={state['global_batch'] or None}, and this sampler {self._global_batch}: "
                "keep the product of the batch size, the accumulated batches and the number of ranks"
            )
        if state["epoch"] < 0 or not 0 <= state["consumed"] <= self._bins:
            raise ResumeError(f"the state is damaged: {dict(state)}")

    def _check_mix(self, state: Mapping[str, int]) -> None:
        assert self._mix is not None
        place = state["consumed"]
        if not 0 <= place <= self._bins or state.get("data") != self._mix._fingerprint_until(place):
            raise ResumeError(
                f"the state is of other data than this mix has in its first {place:,} bins: keep the seed, each "
                "source's name and packed bins, and the weights and the bounds of the phases up to there"
            )
