import sys

from streamlda.cli.main import main

sys.exit(main())
