"""The keywords of `pack` and its kin, for editors and type checkers. A test holds them equal to `Settings`."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from stream.settings import (
    EngineName,
    FormatName,
    LossWeights,
    NormalizerStep,
    OnError,
    Overlong,
    PathLike,
    Shape,
    StageName,
    Strategy,
    Take,
    TrainOn,
    TxtRecord,
    UserStage,
)


class SourceOptions(TypedDict, total=False):
    """Those about records, which each source of a recipe may set for itself."""

    prepare: Callable[[dict[str, Any]], Any] | str | None
    exclude: str | Sequence[str] | None
    txt_record: TxtRecord | None
    shape: Shape | None
    text_field: str | None
    prompt_field: str | None
    completion_field: str | None
    reasoning_field: str | None
    messages_field: str | None
    ignore_fields: str | Sequence[str] | None
    as_chat: bool | None
    on_error: OnError
    max_record_bytes: int
    transform: Callable[[Any], Any] | None
    normalize: NormalizerStep | Sequence[NormalizerStep] | None
    bos: bool | None
    no_bos: bool
    eos: str | None
    no_eos: bool
    parse_special: bool | None
    chat_template: PathLike | None
    split_turns: bool | None
    train_on: TrainOn
    template_vars: Mapping[str, Any] | str | None
    overlong: Overlong | None
    keep: str | Sequence[str] | None
    validation_by: str | None


class Options(SourceOptions, total=False):
    """All the keywords of `pack` and the writers, for annotating a dict of them."""

    pack_size: int | None
    tokenizer: Any
    engine: EngineName
    add_tokens: bool | None
    rejects: PathLike | None
    after: Mapping[StageName, UserStage] | None
    template_date: str | datetime.date | None
    strategy: Strategy
    open_bins: int
    max_sequences: int | None
    align: int
    pad: bool
    pad_id: int | None
    shuffle: int
    seed: int
    max_tokens: int | str | None
    allow_short: bool
    take: Take | None
    validation: float | None
    validation_seed: int
    by_file: bool
    format: FormatName | None
    labels: bool
    loss_weights: LossWeights | None
    sources: bool | None
    part_bins: int | None
    append: bool
    workers: int | str | None
    follow: bool
    max_wait: float | None
    shard: tuple[int, int] | str | None
