import sys

from dbguard._cli import main

sys.exit(main())
