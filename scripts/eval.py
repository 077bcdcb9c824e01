"""`rlhf eval` for `accelerate launch`."""

import sys

from rlhf.cli import main

sys.exit(main(["eval", *sys.argv[1:]]))
