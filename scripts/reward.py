"""`rlhf reward` for `accelerate launch`."""

import sys

from rlhf.cli import main

sys.exit(main(["reward", *sys.argv[1:]]))
