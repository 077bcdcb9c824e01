"""A reward that costs nothing, for both sides."""


def variety(completion_ids: list[list[int]], **_) -> list[float]:
    return [len({token % 512 for token in ids}) / 512 for ids in completion_ids]
