import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.sse import EventSourceResponse, ServerSentEvent

import pgtasks

tasks = pgtasks.App()


@tasks.task
async def write_answer(question: str) -> int:
    words = f"You asked: {question}".split()
    for word in words:
        await asyncio.sleep(0.05)  # stands for a language model
        pgtasks.current().write_stream(word)
    return len(words)


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with tasks.worker():
        yield
    await tasks.aclose()


api = FastAPI(lifespan=lifespan)


@api.post("/answers")
async def ask_question(question: str) -> int:
    return (await write_answer.aenqueue(question)).id


async def find_answer(task_id: int) -> pgtasks.Handle[int]:
    """A dependency, so that a 404 is sent before the response starts. Authorize the user here."""
    try:
        handle = write_answer.handle(task_id)
        if (await handle.ainfo()).name == write_answer.name:
            return handle
    except pgtasks.TaskNotFound, pgtasks.InvalidOption:
        pass
    raise HTTPException(404, f"there is no answer {task_id}")


@api.get("/answers/{task_id}", response_class=EventSourceResponse)
async def stream_answer(
    handle: Annotated[pgtasks.Handle[int], Depends(find_answer)],
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
) -> AsyncIterator[ServerSentEvent]:
    async for item in handle.aread_stream(after=last_event_id):
        data = {"attempt": item.attempt, "word": item.value}
        yield ServerSentEvent(id=str(item.offset), data=data)
    # A browser reconnects until the page closes its EventSource, which it does on this event.
    yield ServerSentEvent(event="end", data=(await handle.ainfo()).state)
