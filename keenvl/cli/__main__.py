"""`python -m keenvl.cli`, and `torchrun -m keenvl.cli`."""

from keenvl.cli import main

if __name__ == "__main__":
    main()
