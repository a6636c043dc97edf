"""Shows a command's flags under their topics."""

from collections.abc import Iterator
from typing import Any

import click

from stream.settings import Topic


class Flag(click.Option):
    def __init__(self, *names: Any, topic: Topic, **traits: Any) -> None:
        super().__init__(*names, **traits)
        self.topic = topic


class TopicalCommand(click.Command):
    def topics(self) -> Iterator[tuple[Topic, list[Flag]]]:
        for topic in Topic:
            if flags := [
                each for each in self.params if isinstance(each, Flag) and each.topic is topic and not each.hidden
            ]:
                yield topic, flags

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for topic, flags in self.topics():
            with formatter.section(topic.value):
                formatter.write_dl([record for each in flags if (record := each.get_help_record(ctx))])
