import sys

from fp8_distopt.cli import main

if __name__ == "__main__":
    sys.exit(main())
