"""`rlhf ppo` for `accelerate launch`."""

import sys

from rlhf.cli import main

sys.exit(main(["ppo", *sys.argv[1:]]))
