import sys

from boxaudit.cli.main import main

sys.exit(main())
