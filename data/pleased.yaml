# A judge: the probability that a small chat model calls a review positive.
model: HuggingFaceTB/SmolLM2-360M-Instruct
rubric: |
  Here is the opening of a review, and how it goes on.

  {prompt}
  {completion}

  Is the review positive or negative? Answer with one word: Positive or Negative.
grades: {Negative: 0, Positive: 1}
