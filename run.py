"""Run capsnets from a checkout: python run.py model=vmg data=covid"""

from experiments.cli import main

if __name__ == "__main__":
    main()
