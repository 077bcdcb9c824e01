"""`rlhf run` for `accelerate launch`."""

import sys

from rlhf.cli import main

sys.exit(main(["run", *sys.argv[1:]]))
