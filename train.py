"""Trains a capsule network: python train.py --config=configs/gtsrb_modified.py"""

import sys

from capsjax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
