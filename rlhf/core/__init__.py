"""Mathematics on tensors.

A row is an episode and a column is a decision. A mask is true where the policy acted, which is always
the start of a row. What lies in masked slots never reaches a result or a gradient.
"""
