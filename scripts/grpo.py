"""`rlhf grpo` for `accelerate launch`."""

import sys

from rlhf.cli import main

sys.exit(main(["grpo", *sys.argv[1:]]))
