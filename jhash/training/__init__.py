"""The contract that methods keep, and the one loop that trains them."""
