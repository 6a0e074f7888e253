import sys

from streamlda.cli.main import run

sys.exit(run())
