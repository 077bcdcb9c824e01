def first_token(completion_ids):
    return [ids[0] / 100 for ids in completion_ids]
