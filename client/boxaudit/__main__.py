import sys

from boxaudit.cli import main

sys.exit(main())
