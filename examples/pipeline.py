"""A workflow as a plain function: steps, a fan-out, and a child that is allowed to fail.

Set PGTASKS_DATABASE_URL, run `pgtasks migrate`, then `python examples/pipeline.py`.
"""

from dataclasses import dataclass

from pgtasks import App, ChildFailed, Limit, SkipRetry, current

app = App()

UPLOADS = {
    "north.csv": "120,80,45",
    "south.csv": "300,15",
    "east.csv": "70,seventy,7",
    "west.csv": "60,60,60",
}


@dataclass
class Report:
    total: int
    skipped: list[str]


def list_uploads() -> list[str]:
    print("listing the uploads")
    return list(UPLOADS)


def publish_report(report: Report) -> None:
    print(f"published a total of {report.total}")


@app.task(limit=Limit("storage", concurrency=2))
def sum_upload(upload: str) -> int:
    try:
        return sum(int(cell) for cell in UPLOADS[upload].split(","))
    except ValueError as error:
        raise SkipRetry(f"{upload} is malformed") from error


@app.task
def build_report() -> Report:
    # This function runs twice: up to the gather, and from the start once the children finish.
    # The step makes the second run see the same list, even if more uploads have arrived.
    ctx = current()
    uploads = ctx.step("list", list_uploads)
    sums = ctx.gather("sum", map(sum_upload.bind, uploads), return_exceptions=True)

    report = Report(total=0, skipped=[])
    for upload, outcome in zip(uploads, sums, strict=True):
        if isinstance(outcome, ChildFailed):
            report.skipped.append(upload)
        else:
            report.total += outcome
    ctx.step("publish", publish_report, report)
    return report


if __name__ == "__main__":
    with app.worker():
        print(build_report.enqueue().result(timeout=60))
    app.close()
