import sys

from scoreguard.cli.main import main

sys.exit(main())
