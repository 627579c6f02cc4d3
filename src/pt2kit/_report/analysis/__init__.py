"""What a program shows without a run: its summary, cost, dangers and differences."""
