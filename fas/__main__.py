import sys

from fas.cli import main

sys.exit(main())
