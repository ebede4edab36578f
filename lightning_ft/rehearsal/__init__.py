"""`lightning-ft rehearse`: runs a program with and without kills, and compares the bits. It loads no torch."""
