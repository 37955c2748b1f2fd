"""What an app needs in order to drive a bundle: C headers, and the contract in words."""
