"""`rlhf dpo` for `accelerate launch`."""

import sys

from rlhf.cli import main

sys.exit(main(["dpo", *sys.argv[1:]]))
