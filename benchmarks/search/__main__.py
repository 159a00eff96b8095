import sys

from benchmarks.search import main

sys.exit(main())
