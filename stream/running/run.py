"""What the stages of one run share."""

from stream.model.stats import Stats
from stream.planning.plan import Plan
from stream.running.host import Host
from stream.running.progress import Progress
from stream.running.reader import PlanReader
from stream.running.steps import Shapes, Steps
from stream.running.tokenizer import RunTokenizer


class Run:
    """Only a `resumable` run can take snapshots, which costs a checksum of the input.

    In a chain by hand, each stage has a run of its own, and all have the `reader` of the first.
    """

    def __init__(self, plan: Plan, host: Host, *, resumable: bool = False, reader: PlanReader | None = None) -> None:
        self.plan = plan
        self.settings = plan.settings
        self.host = host
        self.resumable = resumable
        self.reader = reader or PlanReader(plan, host.loop_token, checksums=resumable)
        self.tokenizer = RunTokenizer(plan, host, is_recorded=resumable)
        sources = {each.source.name: each.settings for each in plan.sources}
        breaks = {each.source.name: each.break_in_pass for each in plan.sources}
        self.steps = Steps(plan.settings, sources, self.tokenizer.get, breaks)
        self.shapes = Shapes(sources, [each.shape for each in plan.sources])

    def report(self, stats: Stats) -> None:
        meter = self.reader.meter
        self.host.watch(Progress(stats, meter.bytes_read, meter.bytes_skipped, meter.bytes_total))
