"""The tool of `tools.py`, for both sides. Each page points to a random next one, so a group's episodes all differ."""

import asyncio
import os
import random
import time

SECONDS = "LOOKUP_SECONDS"  # the environment variable that says how long a call takes


def page_number(calls_left: int) -> int:
    return 100 * calls_left + random.randrange(100)


def text_of(page: int) -> str:
    if page < 200:
        return f"The code is {page_number(0)}."
    return f"See page {page_number(page // 100 - 1)}."


def read(page: int) -> str:
    """Reads a page of the manual.

    Args:
        page: Its number.
    """
    time.sleep(float(os.environ[SECONDS]))
    return text_of(page)


async def read_async(page: int) -> str:
    await asyncio.sleep(float(os.environ[SECONDS]))
    return text_of(page)


read_async.__name__, read_async.__doc__ = read.__name__, read.__doc__  # the model sees the same tool
