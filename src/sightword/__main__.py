"""The entry point of `python -m sightword`."""

import sys

from sightword.cli import main

sys.exit(main())
