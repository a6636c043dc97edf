"""From sequences to bins: fitting, shuffling, placing and gathering."""
