"""`rlhf sft` for `accelerate launch`."""

import sys

from rlhf.cli import main

sys.exit(main(["sft", *sys.argv[1:]]))
