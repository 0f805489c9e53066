"""`tandem status`."""

from collections.abc import Iterable, Sequence
from typing import Any

from tandem.cluster.cli.flags import flags
from tandem.cluster.cli.options import Client, Json, Model, connect
from tandem.cluster.cli.terminal import as_json, as_text


@flags(client=connect)
def status(json: Json = False, model: Model = None, *, client: Client) -> None:
    """Show a running server's models, queues and workers."""
    from google.protobuf.json_format import MessageToDict

    reply = client.status(model)
    if json:
        fields = MessageToDict(reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(as_json(fields))
        return
    several = len(reply.models) > 1
    if several:
        _print_models(reply.models)
    else:
        print(as_text(f"model {reply.model}, draft {reply.draft or 'none'}, context {reply.max_context}"))
    ready = sum(worker.ready for worker in reply.workers)
    print(f"{ready} of {len(reply.workers)} workers ready, {reply.queued_requests} requests queued\n")
    header = ["WORKER", "STATE", "HOST", "PID", "DEVICE", "RUNNING", "KV BLOCKS"]
    rows = [
        [w.worker_id, w.state, w.host, w.pid, w.device, w.running_requests, f"{w.used_blocks}/{w.total_blocks}"]
        for w in reply.workers
    ]
    if several:
        header, rows = [*header, "MODEL"], [[*row, w.model] for row, w in zip(rows, reply.workers, strict=True)]
    _print_table(header, rows)
    stages = [(w.worker_id, i, s.host, s.pid, s.device) for w in reply.workers for i, s in enumerate(w.stages)]
    if stages:
        print()
        _print_table(("WORKER", "STAGE", "HOST", "PID", "DEVICE"), stages)
    for worker in reply.workers:
        if worker.detail:
            print(as_text(f"{worker.worker_id}: {worker.detail}"))


def _print_models(models: Iterable[Any]) -> None:
    rows = [(m.name, m.state, m.ready_workers, m.queued_requests, m.max_context, m.source, m.draft) for m in models]
    _print_table(("MODEL", "STATE", "WORKERS", "QUEUED", "CONTEXT", "SOURCE", "DRAFT"), rows)
    print()


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that are never cut or wrapped, so that `grep` and `awk` can read them too."""
    lines = [header, *([as_text(str(cell)) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
