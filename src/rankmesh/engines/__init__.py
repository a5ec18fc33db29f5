"""What carries a communicator's traffic: the contract, and the engines that fulfil it."""
