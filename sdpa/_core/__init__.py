"""What attention is: its options, their checks, the operators' form of them, and the formula."""
