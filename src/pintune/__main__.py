import sys

from pintune._cli.main import main

sys.exit(main())
