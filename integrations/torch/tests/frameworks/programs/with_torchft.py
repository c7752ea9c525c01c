"""torchft 0.2, which makes a ProcessGroupGloo for each quorum."""

import torchft
from replicas import TIMEOUT, main

main(lambda: torchft.ProcessGroupGloo(timeout=TIMEOUT))
